//! Lists the files in `recipes/`, so that each is in the binary and a new one needs no other change.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=recipes");
    let mut names = Vec::new();
    for entry in std::fs::read_dir("recipes")? {
        let file_name = entry?.file_name();
        names.extend(file_name.to_string_lossy().strip_suffix(".yaml").map(str::to_owned));
    }
    names.sort();

    let mut table = String::new();
    for name in names {
        let path = format!("/recipes/{name}.yaml");
        writeln!(table, "({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), {path:?}))),")?;
    }
    std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("recipes.rs"), format!("&[\n{table}]"))?;
    Ok(())
}
