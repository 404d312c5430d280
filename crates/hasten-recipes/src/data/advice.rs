//! The reader's errors and notices as messages, each with the flag that settles it.

use hasten::Error;
use hasten_data::{Encoding, ErrorKind, Notice, NoticeKind};

/// The flag that named a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileFlag {
    Data,
    EvalData,
    /// The `--data` of `evaluate`.
    Scored,
    Input,
}

impl FileFlag {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Data | Self::Scored => "--data",
            Self::EvalData => "--eval-data",
            Self::Input => "--input",
        }
    }

    pub(super) fn split_flag(self) -> &'static str {
        match self {
            Self::Data | Self::Scored | Self::Input => "--split",
            Self::EvalData => "--eval-split",
        }
    }
}

/// A fault of the data is a refusal. A failure of the disk or the system is not.
pub(super) fn explain_error(error: hasten_data::Error, flag: FileFlag) -> Error {
    if !error.is_refusal() {
        return Error::Other(error.into());
    }
    let split = flag.split_flag();
    let advice = match &error.kind {
        ErrorKind::NotFound if error.path.extension().is_none() => {
            " A dataset on the Hub is OWNER/NAME, or hf://datasets/OWNER/NAME if OWNER is also a folder here."
                .to_owned()
        }
        ErrorKind::InvalidBytes { encoding, .. } if *encoding == Encoding::default() => {
            " Save the file as UTF-8, or name its encoding, as in --encoding windows-1252.".to_owned()
        }
        ErrorKind::InvalidBytes { .. } => {
            " Save the file as UTF-8, or name its true encoding with --encoding.".to_owned()
        }
        ErrorKind::NulByte { .. } => " For UTF-16, pass --encoding utf-16le or --encoding utf-16be. Otherwise check \
                                      that it is the right file, and remove such bytes."
            .to_owned(),
        ErrorKind::SeveralSplits { .. } | ErrorKind::SeveralSheets { .. } | ErrorKind::NoSuchSplit { .. } => {
            format!(" Choose one with {split} NAME.")
        }
        ErrorKind::FileOutsideSplits { .. } => format!(" Choose a split with {split} NAME, or name the files to read."),
        ErrorKind::NoSplits { .. } => format!(" Leave out {split}."),
        ErrorKind::AmbiguousDelimiter { .. } => " Choose one with --delimiter, as in --delimiter ';'.".to_owned(),
        _ => String::new(),
    };
    let is_bad_path = matches!(error.kind, ErrorKind::NotFound | ErrorKind::NoMatch | ErrorKind::InvalidPattern { .. });
    if is_bad_path || flag == FileFlag::EvalData {
        return Error::refused(format!("{}: {error}{advice}", flag.name()));
    }
    Error::refused(format!("{error}{advice}"))
}

pub(super) fn explain_notice(notice: &Notice, flag: FileFlag) -> String {
    let split = flag.split_flag();
    match notice.kind {
        NoticeKind::OtherDelimiter { .. } => format!("{notice} For another separator, pass --delimiter."),
        NoticeKind::OneColumn => format!("{notice} If it has a separator, name it with --delimiter."),
        NoticeKind::PlainText => format!("{notice} If it is a table, pass --delimiter."),
        NoticeKind::NoHeader { .. } => format!("{notice} If that row is a header, pass --header=true."),
        NoticeKind::AssumedHeader { .. } => format!(
            "{notice} If that row is data, name the columns by number, as in --source 1 --target 2. If the header is \
             further down, pass its names to --source and --target."
        ),
        NoticeKind::OneRecord { .. } => format!("{notice} If the records are in a list, choose it with {split} NAME."),
        NoticeKind::OnlyTable { .. } => format!("{notice} For another sheet, pass {split} NAME."),
        _ => notice.to_string(),
    }
}
