//! The directory of a zip file. PyTorch compresses nothing, so each entry can be used where it lies.

use std::collections::HashMap;
use std::ops::Range;

use super::cursor::Cursor;
use super::{MOST_TENSORS, Parsed};

pub(super) const ENTRY: &[u8] = b"PK\x03\x04";
const LISTING: &[u8] = b"PK\x01\x02";
const END: &[u8] = b"PK\x05\x06";
const END_64: &[u8] = b"PK\x06\x06";
const LOCATOR_64: &[u8] = b"PK\x06\x07";
const LOCATOR_LENGTH: usize = 20;
const END_LENGTH: usize = 22;
/// The last record, with the longest comment.
const LONGEST_END: usize = END_LENGTH + u16::MAX as usize;
/// In a field of four bytes, this says that the value is in the zip64 extension.
const EXTENDED: usize = u32::MAX as usize;
const EXTENSION_64: usize = 1;

/// Where each entry's bytes are, by its name within the archive's one folder.
pub(super) fn entries(file: &[u8]) -> Parsed<HashMap<&[u8], Range<usize>>> {
    let (count, start) = directory(file)?;
    if count > 2 * MOST_TENSORS {
        return Err(format!("its archive has {count} entries, which is too many").into());
    }
    let mut listings = Cursor::new(file, start);
    (0..count).map(|_| entry(file, &mut listings)).collect()
}

/// The number of listings, and where the first one is.
fn directory(file: &[u8]) -> Parsed<(usize, usize)> {
    let end = (file.len().saturating_sub(LONGEST_END)..file.len()).rfind(|&at| file[at..].starts_with(END));
    let end = end.filter(|end| end + END_LENGTH <= file.len()).ok_or("it ends too early")?;
    let locator = end.checked_sub(LOCATOR_LENGTH).filter(|&at| file[at..].starts_with(LOCATOR_64));
    let (mut record, count_width, width) = if let Some(locator) = locator {
        let mut record = Cursor::new(file, Cursor::new(file, locator + 8).number(8)?);
        expect(&mut record, END_64)?;
        record.skip(28)?;
        (record, 8, 8)
    } else {
        (Cursor::new(file, end + 10), 2, 4)
    };
    let (count, _length, start) = (record.number(count_width)?, record.number(width)?, record.number(width)?);
    Ok((count, start))
}

fn entry<'a>(file: &'a [u8], listing: &mut Cursor<'a>) -> Parsed<(&'a [u8], Range<usize>)> {
    expect(listing, LISTING)?;
    listing.skip(6)?; // Versions and flags.
    if listing.number(2)? != 0 {
        return Err("its archive is compressed, which torch.save never does".into());
    }
    listing.skip(8)?; // Time and checksum.
    let (mut packed_length, mut length) = (listing.number(4)?, listing.number(4)?);
    let (name_length, extensions_length, comment_length) = (listing.number(2)?, listing.number(2)?, listing.number(2)?);
    listing.skip(8)?; // Disk and attributes.
    let mut start = listing.number(4)?;
    let name = listing.take(name_length)?;
    let mut extensions = Cursor::new(listing.take(extensions_length)?, 0);
    listing.skip(comment_length)?;
    while let (Ok(kind), Ok(values)) = (extensions.number(2), extensions.counted(2)) {
        let mut values = Cursor::new(values, 0);
        for field in [&mut length, &mut packed_length, &mut start] {
            if kind == EXTENSION_64 && *field == EXTENDED {
                *field = values.number(8)?;
            }
        }
    }

    let mut entry = Cursor::new(file, start);
    expect(&mut entry, ENTRY)?;
    entry.skip(22)?; // What the listing has said.
    let name_and_padding = entry.number(2)? + entry.number(2)?;
    entry.skip(name_and_padding)?;
    Ok((name.splitn(2, |&byte| byte == b'/').last().unwrap_or(name), entry.skip(length)?))
}

fn expect(cursor: &mut Cursor, signature: &[u8]) -> Parsed<()> {
    if cursor.take(signature.len())? == signature { Ok(()) } else { Err("its archive is damaged".into()) }
}
