//! The built-in recipes, and shell completions.

use super::*;

const RECIPE: &str = "smollm2-135m-lora";

#[test]
fn every_file_in_recipes_is_listed_and_stands_by_itself() {
    let scratch = Scratch::new();
    let table = scratch.run("recipes").ends(0, &[]).stdout;
    let list = scratch.run("recipes --json").json();
    let recipes = list["recipes"].as_array().unwrap();
    assert_eq!(recipes.len(), std::fs::read_dir(project("recipes")).unwrap().count());
    for recipe in recipes {
        let name = recipe["name"].as_str().unwrap();
        let text = std::fs::read_to_string(project(&format!("recipes/{name}.yaml"))).unwrap();
        assert_eq!(recipe["yaml"], text);
        assert!(table.contains(name) && recipe["model"].as_str().unwrap().contains('/'), "{name}");
        assert!(text.contains(&format!("#   hasten finetune --config {name} --data ")), "{name}");
        assert!(!text.contains("samples/") && !text.contains("recipes/"), "{name}");
    }
    let printed = scratch.run(&format!("recipes {RECIPE}")).ends(0, &[]).stdout;
    assert_eq!(printed, std::fs::read_to_string(project(&format!("recipes/{RECIPE}.yaml"))).unwrap());
}

#[test]
fn a_name_is_a_recipe_unless_a_file_has_it() {
    let job = format!("--config {RECIPE} {CHAT} --epochs 1 --dry-run --json");
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path(RECIPE)).unwrap();
    assert_eq!(scratch.finetune(&job).json()["steps"], 1);
    assert_eq!(Scratch::new().write(RECIPE, "batch_size: 2").finetune(&job).json()["steps"], 8);
}

#[test]
fn a_near_miss_gets_a_suggestion() {
    let scratch = Scratch::new();
    for typed in ["smolm2-135m-lora", "recipes/smollm2-135m-lora.yaml", "smollm2-135"] {
        scratch.finetune(&format!("--config {typed}")).refused(&["did you mean", &format!("`{RECIPE}`")]);
    }
    scratch.run("recipes smolm2-135m-lora").refused(&[&format!("did you mean `{RECIPE}`")]);
    assert!(!scratch.run("recipes xyz").ends(2, &["`xyz`"]).stderr.contains("did you mean"));
}

#[test]
fn a_recipes_columns_give_way_to_a_file_without_them() {
    let run = |data: &str| Scratch::new().finetune(&format!("--config t5-small-translate --model t5 --dry-run {data}"));
    run("--data fr-en.jsonl").ends(0, &["`en` given `fr`"]);
    run("--data chat.jsonl").ends(0, &["has no `fr`", "`completion` given `prompt`"]);
    run("--data chat.jsonl --source fr").refused(&["has no `fr`"]);
}

#[test]
fn bash_completes_commands_flags_and_recipes() {
    let scratch = Scratch::new();
    scratch.write("hasten.bash", scratch.run("completions bash").ends(0, &[]).stdout);
    for (words, expected) in
        [("fine", "finetune"), ("finetune --lora-ra", "--lora-rank"), ("recipes smollm2-135m-l", RECIPE)]
    {
        let script = format!(
            "source hasten.bash; COMP_WORDS=(hasten {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _hasten hasten ${{COMP_WORDS[COMP_CWORD]}} ${{COMP_WORDS[COMP_CWORD - 1]}}; echo ${{COMPREPLY[@]}}"
        );
        let outcome = Outcome::of(Command::new("bash").current_dir(scratch.path("")).args(["-c", &script]));
        assert_eq!(outcome.ends(0, &[]).stdout.trim(), expected);
    }
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(scratch.run(&format!("completions {shell}")).ends(0, &[]).stdout.contains("lora-rank"), "{shell}");
    }
    scratch.run("completions dos").refused(&["bash"]);
}
