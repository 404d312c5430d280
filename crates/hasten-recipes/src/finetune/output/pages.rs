//! Writing the model card and the report, but never over a file or an edit of the user's.

use std::io::{self, BufReader};
use std::path::Path;

use hasten::torch::note;
use hasten_report::Summary;

use super::metrics::METRICS;
use super::record::OutputRecord;

#[derive(Clone, Copy)]
struct Page {
    name: &'static str,
    /// The name that the page takes if a file of the user's has the first.
    spare: &'static str,
}

const CARD: Page = Page { name: "README.md", spare: "README.hasten.md" };
const REPORT: Page = Page { name: "report.html", spare: "report.hasten.html" };
pub(super) const PAGE_NAMES: [&str; 4] = [CARD.name, CARD.spare, REPORT.name, REPORT.spare];

pub(super) fn write(folder: &Path, summary: &Summary, record: &mut OutputRecord) -> io::Result<()> {
    let metrics = folder.join(METRICS);
    let report = if metrics.is_file() {
        summary.html(BufReader::new(fs_err::File::open(metrics)?))
    } else {
        summary.html(io::empty())
    };
    write_page(folder, CARD, &summary.model_card(), record)?;
    write_page(folder, REPORT, &report, record)?;
    warn_of_old_report(&folder.join(REPORT.name));
    Ok(())
}

/// Removes the pages, once the model that they describe has been replaced by one that has none.
pub(super) fn remove(folder: &Path, record: &mut OutputRecord) -> io::Result<()> {
    for name in PAGE_NAMES {
        if record.is_unchanged(folder, name) {
            fs_err::remove_file(folder.join(name))?;
            record.files.remove(name);
        }
    }
    Ok(())
}

/// A report from before hasten kept a record cannot be told from an edited one, so it has stayed.
fn warn_of_old_report(path: &Path) {
    let names_the_data = |page: String| page.contains(">hasten report<") && page.contains(" on <b>");
    if path.is_file() && fs_err::read_to_string(path).is_ok_and(names_the_data) {
        note(format_args!(
            "Warning: {} is an earlier hasten's, which shows the data's path and held-out rows. Remove it before you \
             publish the folder.",
            path.display()
        ));
    }
}

fn write_page(folder: &Path, page: Page, content: &str, record: &mut OutputRecord) -> io::Result<()> {
    let Page { name, spare } = page;
    let is_free = |name| folder.join(name).symlink_metadata().is_err() || record.is_unchanged(folder, name);
    if is_free(name) {
        return record.write_file(folder, name, content.as_bytes());
    }
    let path = folder.join(name);
    if is_free(spare) {
        note(format_args!("Notice: {} may be your work, so it stays, and this run's is {spare}", path.display()));
        return record.write_file(folder, spare, content.as_bytes());
    }
    note(format_args!(
        "Notice: {} and {spare} may be your work, so they stay, and this run writes neither",
        path.display()
    ));
    Ok(())
}
