use super::*;

#[test]
#[ignore = "needs WILD_DATA: a folder of data files, with a SOURCES.tsv that has the columns `file` and `records`"]
fn files_from_elsewhere_give_their_counts() {
    let folder = std::path::PathBuf::from(std::env::var_os("WILD_DATA").unwrap());
    let sources = read_path(&folder.join("SOURCES.tsv"), "file records").rows;
    let sources = sources.as_array().unwrap();
    assert_eq!(sources.len() + 1, std::fs::read_dir(&folder).unwrap().count(), "SOURCES.tsv must list every file");
    for source in sources {
        let file = folder.join(source["file"].as_str().unwrap());
        let mut outcomes = vec![read_path(&file, "")];
        // The count of a file with splits is the sum over the splits that its refusal names.
        if let Some(ErrorKind::SeveralSplits { names }) = outcomes[0].refusal.take().map(|error| error.kind) {
            outcomes = names.iter().map(|split| read_path(&file, &format!("split={split}"))).collect();
        }
        let rows: Vec<_> = outcomes.iter().flat_map(|outcome| outcome.rows.as_array().unwrap()).collect();
        assert!(rows.iter().all(|row| row.is_object()), "{}", file.display());
        assert_eq!(source["records"], rows.len().to_string(), "{}", file.display());
    }
}
