//! Data files as people save them, read as a stream of JSON records in constant memory.
//!
//! `docs/data-files.md` states the formats, the rules and the limits. Errors and notices carry their facts as fields.
//! Their text names no command-line flag: a caller matches on the kind, and adds the flag that settles it.

mod error;
mod files;
mod format;
mod json;
mod lines;
mod notice;
mod output_filter;
mod panics;
mod parquet_file;
mod plain_text;
mod records;
mod row;
mod slices;
mod source;
mod splits;
mod table;
mod text;

#[doc(hidden)]
pub use error::counted;
pub use error::{Error, ErrorKind, JsonMistake, RowError, UnsupportedFormat};
pub use files::files_at;
pub use notice::{Notice, NoticeKind};
pub use output_filter::OutputFilter;
pub use records::{ReadOptions, Records};
pub use row::{Place, Position, Record, Row};
pub use slices::{InvalidSlice, Slice, SplitPart};
pub use table::{Delimiter, InvalidDelimiter};
pub use text::{Encoding, UnknownEncoding};
