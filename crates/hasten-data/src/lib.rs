//! Data files as people save them, read as a stream of JSON records in constant memory.
//!
//! `docs/data-files.md` states the formats, the rules and the limits.

mod encoding;
mod error;
mod files;
mod format;
mod input;
mod json;
mod output_filter;
mod parquet_file;
mod plain_text;
mod records;
mod row;
mod source;
mod splits;
mod table;

pub use error::Error;
pub use output_filter::OutputFilter;
pub use records::{ReadOptions, Records};
pub use row::{Place, Record, Row};
