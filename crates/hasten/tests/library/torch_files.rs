//! Files that `torch.save` wrote, from tests/formats/weights.

use std::path::{Path, PathBuf};

use hasten::{Result, WeightFiles, WeightSource};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const FORMS: &[&str] = &["zip.bin", "zip64.bin", "protocol4.bin", "legacy.bin"];
/// The three pickles that begin the older form, the last two emptied.
const OLDER_START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats/weights").join(name)
}

fn open(bytes: &[u8]) -> Result<WeightFiles> {
    let file = tempfile::Builder::new().suffix(".bin").tempfile().unwrap();
    fs_err::write(file.path(), bytes).unwrap();
    WeightFiles::open([file.path()])
}

/// A file in the older form, as Python 2 wrote it, with a view `w` of four floats. `view` is its offset, shape and
/// strides as pickle instructions.
fn with_view(view: &[u8]) -> Result<WeightFiles> {
    let before = b"ccollections\nOrderedDict\n]](U\x01wctorch._utils\n_rebuild_tensor_v2\n\
                   ((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04NtQ";
    let floats = [0.0, 1.0, 2.0, 3.0].map(f32::to_le_bytes);
    open(
        &[OLDER_START, before, view, b"\x89NtRea\x85R.]U\x010a.", &4_u64.to_le_bytes(), floats.as_flattened()].concat(),
    )
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, part: &str) {
    let message = result.err().expect("a refusal").to_string();
    assert!(message.contains(part), "{part:?} is not in {message:?}");
}

#[test]
fn every_form_holds_what_safetensors_holds() -> Result<()> {
    let expected = WeightFiles::open([path("same.safetensors")])?;
    for form in FORMS {
        let files = WeightFiles::open([path(form)])?;
        assert!(files.names().eq(expected.names()), "{form}");
        for name in expected.names() {
            let describe = |files: &WeightFiles| -> Result<_> {
                let tensor = files.get(name)?;
                Ok((tensor.dtype(), tensor.shape(), tensor.to_bytes()?, files.checksum(name)?))
            };
            assert_eq!(describe(&files)?, describe(&expected)?, "{name} in {form}");
        }
        assert!(files.are_equal("grid", "tied") && files.are_equal("transposed", "transposed_copy"));
        assert!(!files.are_equal("grid", "transposed") && !files.are_equal("grid", "absent"));
        files.load("brain", &[2, 2])?;
        assert_refused(files.load("positions", &[1, 5]), "I64");
    }
    Ok(())
}

#[test]
fn other_contents_are_refused_by_name() {
    assert_refused(WeightFiles::open([path("calls.bin")]), ".print\", and hasten runs no code");
    assert_refused(WeightFiles::open([path("nested.bin")]), "state_dict()");
    assert_refused(WeightFiles::open([path("compressed.bin")]), "is compressed");
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull");
    for form in FORMS {
        let bytes = fs_err::read(path(form)).unwrap();
        assert_refused(open(&bytes[..bytes.len() - 9]), "ends too early");
    }
}

#[test]
fn one_changed_bit_in_a_tensor_fails_its_checksum() -> Result<()> {
    let grid = WeightFiles::open([path("same.safetensors")])?.get("grid")?.to_bytes()?;
    for form in ["zip.bin", "zip64.bin"] {
        let mut bytes = fs_err::read(path(form)).unwrap();
        let start = bytes.windows(grid.len()).position(|window| window == grid).unwrap();
        bytes[start] ^= 1;
        assert_refused(open(&bytes), ".bin is not a whole PyTorch file: its entry \"data/");
        assert_refused(open(&bytes), "does not match its checksum");
    }
    Ok(())
}

#[test]
fn a_view_must_lie_within_its_storage() {
    assert_eq!(crate::values(&with_view(b"K\x01K\x02\x85K\x02\x85").unwrap().get("w").unwrap()), [1.0, 3.0]);
    for view in [
        &b"K\x02K\x02\x85K\x02\x85"[..],                               // One past the end.
        b"K\x00K\x05\x85K\x01\x85",                                    // Too long.
        b"K\x03K\x02\x85J\xff\xff\xff\xff\x85",                        // Backwards.
        b"K\x00J\xff\xff\xff\x7f\x85K\x00\x85",                        // One element, two billion times.
        b"K\x00K\x04\x85\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f\x85", // A stride that overflows.
        b"K\x00K\x02\x85)",                                            // No stride.
    ] {
        assert_refused(with_view(view), "\"w\" does not fit its storage");
    }
}

#[test]
fn endless_nesting_is_refused() {
    assert_refused(open(&[OLDER_START, b")", &vec![0x85; 3_000_000], b"."].concat()), "steps");
}

fn read_all(bytes: &[u8]) {
    let Ok(files) = open(bytes) else { return };
    for name in files.names() {
        let _ = (files.get(name), files.checksum(name), files.are_equal(name, "grid"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_bytes_cause_a_panic(
        start in select(vec![&b""[..], b"PK\x03\x04", OLDER_START]),
        bytes in prop::collection::vec(prop_oneof![any::<u8>(), select(&b"()]}NKQRabehqstu.\x00\x85\x86\x94"[..])], 0..64),
    ) {
        read_all(&[start, &bytes].concat());
    }

    #[test]
    fn no_damage_causes_a_panic(form in select(FORMS), damage in prop::collection::vec(any::<(Index, u8)>(), 1..5)) {
        let mut bytes = fs_err::read(path(form)).unwrap();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        read_all(&bytes);
    }
}
