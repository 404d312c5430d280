use super::*;

/// Each file holds its own name.
fn read_among(files: &str, path: &str, asked: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    for name in files.split(' ') {
        let file = folder.path().join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, name).unwrap();
    }
    read_path(&folder.path().join(path), asked)
}

fn texts(names: &str) -> Value {
    names.split(' ').map(|name| json!({"text": name})).collect()
}

#[test]
fn data_files_are_read_in_order_of_name() {
    let files = "c.txt a/b.txt .cache/d.txt .e.txt README.md logo.png";
    read_among(files, "", "").gives(&texts("a/b.txt c.txt")).says("logo.png");
    read_among(files, "**/*.txt", "").gives(&texts("a/b.txt c.txt"));
    read_among(files, "*.csv", "").refused("matches no");
    read_among(files, "", "split=train").refused("has no splits");
}

#[test]
fn splits_are_never_merged() {
    let shards = "data/train-0-of-2.txt data/train-1-of-2.txt data/test-0-of-1.txt";
    for path in ["", "data/*"] {
        read_among(shards, path, "").refused("`test`, `train`");
        read_among(shards, path, "split=train").gives(&texts("data/train-0-of-2.txt data/train-1-of-2.txt"));
    }
    read_among(shards, "", "split=dev").refused("no split `dev`");
    read_among("train/a.txt dev/a.txt", "", "split=dev").gives(&texts("dev/a.txt"));
    read_among("train/a.txt dev/a.txt", "dev", "").gives(&texts("dev/a.txt"));
    read_among("fr-en.txt fr-en.test.txt", "", "").refused("never merged");
}

#[test]
fn documents_are_named_for_topics_and_not_for_splits() {
    let pages = "guide/setup.markdown intro.md testing.md";
    read_among(pages, "", "").gives(&texts(pages)).says("not taken for splits");
    read_among("train.md test.md", "", "").refused("never merged");
    read_among("intro.md test/a.md", "", "").refused("never merged");
}
