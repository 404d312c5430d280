//! The recipes that are built into the binary: `hasten recipes`, and `--config NAME`.

use std::fmt;
use std::path::Path;

use hasten::{Result, refuse};
use hasten_recipes::Config;
use serde::Serialize;

/// The name and the text of each file in `recipes/`.
const RECIPES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/recipes.rs"));
const MOST_SUGGESTED: usize = 5;
const LONGEST_NAME: usize = 100;

#[derive(Serialize)]
pub(crate) struct Recipe {
    name: &'static str,
    model: &'static str,
    /// The first line of its opening comment.
    description: &'static str,
    yaml: &'static str,
}

#[derive(Serialize)]
pub(crate) struct RecipeList {
    recipes: Vec<Recipe>,
}

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|(name, _)| *name)
}

pub(crate) fn list() -> RecipeList {
    let recipes = RECIPES.iter().map(|&(name, yaml)| {
        let first_after = |start: &str| yaml.lines().find_map(|line| line.strip_prefix(start)).unwrap_or_default();
        Recipe { name, model: first_after("model: "), description: first_after("# "), yaml }
    });
    RecipeList { recipes: recipes.collect() }
}

pub(crate) fn find(name: &str) -> Result<Recipe> {
    match list().recipes.into_iter().find(|recipe| recipe.name == name) {
        Some(recipe) => Ok(recipe),
        None => refuse!("there is no recipe `{name}`{}. `hasten recipes` lists them.", suggestion(name)),
    }
}

/// A file wins over a recipe of its name. A folder does not, since it may be an earlier run's output.
pub(crate) fn config(named: &Path) -> Result<Config<'_>> {
    let is_absent = matches!(named.try_exists(), Ok(false));
    if (is_absent || named.is_dir())
        && let Some(&(name, text)) = RECIPES.iter().find(|(name, _)| named == Path::new(name))
    {
        return Ok(Config::Recipe { name, text });
    }
    if is_absent {
        let suggestion = suggestion(&named.to_string_lossy());
        refuse!(
            "--config: {} is neither a file nor a recipe{suggestion}. `hasten recipes` lists them.",
            named.display()
        );
    }
    Ok(Config::File(named))
}

/// The recipe that `typed` is a slip for or the path of, or else those whose names begin with it.
fn suggestion(typed: &str) -> String {
    let file_name = typed.rsplit('/').next().unwrap_or(typed).to_lowercase();
    let wanted = file_name.trim_end_matches(".yaml").trim_end_matches(".yml").replace('_', "-");
    if wanted.is_empty() || wanted.len() > LONGEST_NAME {
        return String::new();
    }
    let near: Vec<_> = match names().map(|name| (strsim::osa_distance(&wanted, name), name)).min() {
        Some((distance, name)) if distance <= wanted.len() / 4 => vec![name],
        _ => names().filter(|name| name.starts_with(&wanted)).take(MOST_SUGGESTED).collect(),
    };
    if near.is_empty() { String::new() } else { format!(" (did you mean `{}`?)", near.join("` or `")) }
}

impl fmt::Display for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.yaml.trim_end())
    }
}

impl fmt::Display for RecipeList {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = names().map(str::len).max().unwrap_or_default();
        let lines = self.recipes.iter().map(|recipe| format!("{:width$}  {}", recipe.name, recipe.description));
        formatter.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
