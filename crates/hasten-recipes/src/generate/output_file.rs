//! The file that `--output` names. It appears whole or not at all, and takes the place of no input.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use hasten::{Error, Result, refuse};
use hasten_data::Record;

use super::csv_cells::{cell, text_cell};

/// Without it, Excel reads a CSV file in the system's old encoding.
const BYTE_ORDER_MARK: &str = "\u{feff}";
/// Temporary files are private unless they are given this mode.
const UMASK_DECIDES: u32 = 0o666;

pub(super) struct OutputFile {
    pub(super) path: PathBuf,
    pub(super) is_csv: bool,
    may_overwrite: bool,
    /// The file that is there now.
    existing: Option<Metadata>,
}

/// The rows so far. They are in a file with no name, so that a job that is stopped leaves nothing behind.
pub(super) struct Rows<'a> {
    output: &'a OutputFile,
    file: File,
    writer: RowWriter,
}

enum RowWriter {
    JsonLines(BufWriter<File>),
    Csv { writer: Box<csv::Writer<File>>, columns: Vec<String> },
}

impl OutputFile {
    /// Checks the name, and writes nothing.
    pub(super) fn plan(path: &Path, input: Option<&PathBuf>, may_overwrite: bool) -> Result<Self> {
        let name = path.display();
        let is_csv = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("csv") => true,
            Some("jsonl" | "ndjson") => false,
            _ => refuse!("--output is {name}, which tells no format. End it in .jsonl or .csv."),
        };
        let output = Self { path: path.to_owned(), is_csv, may_overwrite, existing: path.metadata().ok() };
        // An input that cannot be listed is refused when it is opened.
        for file in input.and_then(|input| hasten_data::files_at(input).ok()).unwrap_or_default() {
            output.check_is_not(&file)?;
        }
        if output.existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            refuse!("--output is {name}, which is not a plain file. Choose another name.");
        }
        if !may_overwrite && path.symlink_metadata().is_ok() {
            refuse!("{name} already exists. Choose another --output, or pass --overwrite to replace it.");
        }
        Ok(output)
    }

    /// Refuses a file that is read, under whatever name or link.
    fn check_is_not(&self, input: &Path) -> Result<()> {
        if let Some(existing) = &self.existing
            && let Ok(input) = input.metadata()
            && (input.dev(), input.ino()) == (existing.dev(), existing.ino())
        {
            refuse!(
                "--output is {}, which --input reads. Choose another name, outside the input.",
                self.path.display()
            );
        }
        Ok(())
    }

    /// `columns` are those of a CSV file.
    pub(super) fn start(&self, columns: &[String]) -> Result<Rows<'_>> {
        let created = fs_err::create_dir_all(self.folder()).and_then(|()| tempfile::tempfile_in(self.folder()));
        let file = created
            .or_else(|error| refuse!("cannot write {}: {error}. Choose another --output.", self.path.display()))?;
        let writer = if self.is_csv { start_csv(&file, columns) } else { start_json_lines(&file) };
        Ok(Rows { output: self, writer: writer.map_err(|error| self.failure(&error))?, file })
    }

    fn folder(&self) -> &Path {
        match self.path.parent() {
            Some(folder) if !folder.as_os_str().is_empty() => folder,
            _ => Path::new("."),
        }
    }

    fn failure(&self, error: &io::Error) -> Error {
        Error::Other(format!("cannot write {}: {error}", self.path.display()).into())
    }
}

fn start_json_lines(file: &File) -> io::Result<RowWriter> {
    Ok(RowWriter::JsonLines(BufWriter::new(file.try_clone()?)))
}

fn start_csv(mut file: &File, columns: &[String]) -> io::Result<RowWriter> {
    file.write_all(BYTE_ORDER_MARK.as_bytes())?;
    let mut writer = csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(file.try_clone()?);
    writer.write_record(columns.iter().map(|name| text_cell(name)))?;
    Ok(RowWriter::Csv { writer: writer.into(), columns: columns.to_vec() })
}

impl RowWriter {
    fn write(&mut self, record: &Record) -> io::Result<()> {
        match self {
            Self::JsonLines(writer) => {
                serde_json::to_writer(&mut *writer, record)?;
                writeln!(writer)
            }
            Self::Csv { writer, columns } => {
                Ok(writer.write_record(columns.iter().map(|name| record.get(name).map(cell).unwrap_or_default()))?)
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::JsonLines(writer) => writer.flush(),
            Self::Csv { writer, .. } => writer.flush(),
        }
    }
}

impl Rows<'_> {
    pub(super) fn write(&mut self, record: &Record) -> Result<()> {
        self.writer.write(record).map_err(|error| self.output.failure(&error))
    }

    /// Gives the rows their name. If that fails, as when another job has taken it, they are kept under another.
    pub(super) fn finish(mut self) -> Result<()> {
        let output = self.output;
        let whole = self.copy_to_named_file().map_err(|error| output.failure(&error))?;
        let outcome =
            if output.may_overwrite { whole.persist(&output.path) } else { whole.persist_noclobber(&output.path) };
        let Err(tempfile::PersistError { error, file }) = outcome else { return Ok(()) };
        let (_, kept) = file.keep().map_err(|_| output.failure(&error))?;
        Err(Error::Other(format!("{}. The predictions are in {}.", output.failure(&error), kept.display()).into()))
    }

    fn copy_to_named_file(&mut self) -> io::Result<tempfile::NamedTempFile> {
        self.writer.flush()?;
        self.file.rewind()?;
        let mode = Permissions::from_mode(UMASK_DECIDES);
        let mut named =
            tempfile::Builder::new().prefix(".hasten-").permissions(mode).tempfile_in(self.output.folder())?;
        // A file that was private stays so.
        if let Some(existing) = &self.output.existing {
            named.as_file().set_permissions(existing.permissions())?;
        }
        io::copy(&mut self.file, named.as_file_mut())?;
        named.as_file().sync_all()?;
        Ok(named)
    }
}
