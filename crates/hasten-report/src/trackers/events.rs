//! The part of TensorBoard's file format that scalars need. Tags are those of its `event.proto` and `summary.proto`.

use std::io::{self, BufReader, Read};
use std::path::Path;

use prost::Message;

#[derive(Message)]
pub(super) struct Event {
    #[prost(double, tag = 1)]
    pub(super) wall_time: f64,
    #[prost(int64, tag = 2)]
    pub(super) step: i64,
    #[prost(oneof = "Content", tags = "3, 5, 7")]
    pub(super) content: Option<Content>,
}

#[derive(prost::Oneof)]
pub(super) enum Content {
    #[prost(string, tag = 3)]
    FileVersion(String),
    #[prost(message, tag = 5)]
    Scalars(Scalars),
    #[prost(message, tag = 7)]
    SessionLog(SessionLog),
}

#[derive(Message)]
pub(super) struct Scalars {
    #[prost(message, repeated, tag = 1)]
    pub(super) values: Vec<Scalar>,
}

#[derive(Message)]
pub(super) struct Scalar {
    #[prost(string, tag = 1)]
    pub(super) tag: String,
    /// Optional, or a zero would be left out and read as no value.
    #[prost(float, optional, tag = 2)]
    pub(super) value: Option<f32>,
}

#[derive(Message)]
pub(super) struct SessionLog {
    #[prost(int32, tag = 1)]
    status: i32,
}

impl SessionLog {
    /// Makes the reader forget what it has from this event's step on.
    pub(super) const START: Self = Self { status: 1 };
}

impl Event {
    /// A TFRecord: the length and the message, each followed by its checksum.
    pub(super) fn to_record(&self) -> Vec<u8> {
        let message = self.encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        [&length[..], &masked_checksum(&length), &message, &masked_checksum(&message)].concat()
    }
}

/// Enough of any writer's event to tell its step.
#[derive(Message)]
struct EventStep {
    #[prost(int64, tag = 2)]
    step: i64,
}

/// The highest step in an event file, up to any record that is cut or damaged.
pub(super) fn highest_step(path: &Path) -> io::Result<i64> {
    let mut file = BufReader::new(fs_err::File::open(path)?);
    let mut read = |count: u64| {
        let mut bytes = Vec::new();
        file.by_ref().take(count).read_to_end(&mut bytes).map(|_| bytes)
    };
    let mut highest = 0;
    while let Some((length, checksum)) = read(12)?.split_first_chunk()
        && checksum == masked_checksum(length)
        && let Ok(event) = EventStep::decode(&read(u64::from_le_bytes(*length))?[..])
    {
        highest = highest.max(event.step);
        read(4)?;
    }
    Ok(highest)
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
