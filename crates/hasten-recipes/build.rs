//! Names the code that turns records into tokens, so that the cache of one build is never read by another.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

/// Those of the workspace are absent from a crate that is built by itself, whose version then tells.
const SOURCES: [&str; 4] = ["src", "../hasten-hub/src", "../hasten-models/src", "../../Cargo.lock"];

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    env!("CARGO_PKG_VERSION").hash(&mut hasher);
    for source in SOURCES.map(Path::new).into_iter().filter(|source| source.exists()) {
        println!("cargo::rerun-if-changed={}", source.display());
        hash_contents(source, &mut hasher)?;
    }
    println!("cargo::rustc-env=HASTEN_SOURCE_HASH={:x}", hasher.finish());
    Ok(())
}

fn hash_contents(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        std::fs::read(path)?.hash(hasher);
    } else if path.is_dir() {
        let mut children = path.read_dir()?.map(|child| Ok(child?.path())).collect::<std::io::Result<Vec<_>>>()?;
        children.sort();
        for child in children {
            hash_contents(&child, hasher)?;
        }
    }
    Ok(())
}
