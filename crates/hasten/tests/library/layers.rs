//! The crate's source keeps to the layers that `lib.rs` declares, and names no command-line flag.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

fn source_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(source_files(&path));
        } else {
            files.push(path);
        }
    }
    files
}

/// A file without its comments, which may link to anything, and without its unit tests.
fn code_of(file: &Path) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let product = text.split("#[cfg(test)]").next().unwrap();
    product.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '_').filter(|word| !word.is_empty())
}

/// The layer of each module, and of each name that `lib.rs` exports from one. Blank lines part the layers.
fn layers(lib: &str) -> HashMap<&str, usize> {
    let mut layers = HashMap::new();
    for (layer, paragraph) in lib.split("\n\n").enumerate() {
        for line in paragraph.lines() {
            let declared = line.trim_start_matches("pub ").strip_prefix("mod ");
            if let Some(module) = declared.and_then(|rest| rest.strip_suffix(';')) {
                layers.insert(module, layer);
            }
        }
    }
    for export in lib.split("\npub use ").skip(1) {
        let statement = export.split(';').next().unwrap();
        let (module, _) = statement.split_once("::").unwrap();
        let (_, names) = statement.rsplit_once("::").unwrap();
        if let Some(&layer) = layers.get(module) {
            layers.extend(words(names).map(|name| (name, layer)));
        }
    }
    layers
}

/// The modules and exported names that some code takes from the crate's root.
fn imports(code: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{') {
            Some(list) => names.extend(words(list.split('}').next().unwrap())),
            None => names.extend(words(path).next()),
        }
    }
    names
}

#[test]
fn no_module_imports_from_a_layer_above_its_own() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = std::fs::read_to_string(src.join("lib.rs")).unwrap();
    let layers = layers(&lib);
    assert!(layers["Group"] < layers["Settings"] && layers["Settings"] < layers["Run"]);

    let mut checked = 0;
    let mut upward = Vec::new();
    for file in source_files(&src) {
        let relative = file.strip_prefix(&src).unwrap();
        let module = words(relative.to_str().unwrap()).next().unwrap();
        if module == "lib" {
            continue;
        }
        for name in imports(&code_of(&file)) {
            let Some(layer) = layers.get(name) else { continue };
            checked += 1;
            if *layer > layers[module] {
                upward.push(format!("{} imports {name}", relative.display()));
            }
        }
    }
    assert!(checked > 200, "only {checked} imports were found");
    assert_eq!(upward, [""; 0]);
}

#[test]
fn no_message_of_the_engine_or_the_models_names_a_flag() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut naming = Vec::new();
    for name in ["hasten", "hasten-models", "hasten-data"] {
        for file in source_files(&crates.join(name).join("src")) {
            let code = code_of(&file);
            let has_flag =
                code.split("--").skip(1).any(|rest| rest.starts_with(|first: char| first.is_ascii_lowercase()));
            if has_flag {
                naming.push(file);
            }
        }
    }
    assert!(naming.is_empty(), "give these errors a Remedy, or a variant for the command to word: {naming:?}");
}
