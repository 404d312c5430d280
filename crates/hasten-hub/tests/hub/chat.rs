//! Chat templates.

use hasten_hub::{Chat, ChatTemplate, Rendering, Result, Tokenizer};
use serde_json::{Value, json};

use crate::tokenizers::load;
use crate::{assert_refused, folder_with};

fn render(template: &Value, others: &[(&str, &str)], messages: &[Value]) -> Result<String> {
    let config = json!({"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"});
    load(&config, others).unwrap().chat_template().unwrap().render(messages, true)
}

/// Each `expected` is what `render_jinja_template` of transformers 5.27 gives with a generation prompt, and with
/// `<s>` and `</s>` as the only special tokens.
#[test]
fn the_constructs_of_real_templates_render_as_in_transformers() {
    let fixture: Value = serde_json::from_str(include_str!("chat_cases.json")).unwrap();
    for case in fixture["cases"].as_array().unwrap() {
        let text = render(&case["template"], &[], fixture["messages"].as_array().unwrap()).unwrap();
        assert_eq!(text, case["expected"], "{}", case["about"]);
    }
}

#[test]
fn the_file_wins_over_the_config_and_a_list_needs_a_default() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    assert_eq!(render(&named, &[], &[]).unwrap(), "plain");
    assert_eq!(render(&named, &[("chat_template.jinja", "file")], &[]).unwrap(), "file");
    assert_refused(render(&json!([named[0]]), &[], &[]), &["\"default\""]);
}

#[test]
fn a_processors_template_is_the_last_choice_and_is_saved() {
    let files = [("chat_template.json", r#"{"chat_template": "processor"}"#)];
    assert_eq!(render(&json!("config"), &files, &[]).unwrap(), "config");
    assert_eq!(render(&Value::Null, &files, &[]).unwrap(), "processor");

    let saved_template = |tokenizer: &Tokenizer, file: &str| {
        let (folder, _) = folder_with(&[]);
        tokenizer.save(folder.path()).unwrap();
        std::fs::read_to_string(folder.path().join(file)).ok()
    };
    let alone = load(&json!({}), &files).unwrap();
    assert_eq!(saved_template(&alone, "chat_template.jinja").as_deref(), Some("processor"));
    let mut beside_config = load(&json!({"chat_template": "config"}), &files).unwrap();
    assert_eq!(saved_template(&beside_config, "chat_template.json").as_deref(), Some(files[0].1));
    // A processor would take it over the new one.
    beside_config.set_chat_template("new".as_ref(), [("default".to_owned(), "new".to_owned())].into()).unwrap();
    assert_eq!(saved_template(&beside_config, "chat_template.json"), None);
}

fn apply(template: &ChatTemplate, tools: Option<&Value>) -> Rendering {
    let arguments = json!({"mood": "calm"});
    let arguments = arguments.as_object().unwrap();
    let now = std::time::UNIX_EPOCH + std::time::Duration::from_hours(24 * 500);
    template.apply(Chat { messages: &[], tools, arguments, add_generation_prompt: false, now }).unwrap()
}

#[test]
fn a_template_sees_tools_arguments_the_time_and_every_named_token() {
    let template = "{{ 'none' if tools is none else tools | tojson }} {{ mood }} {{ strftime_now('%Y') }} \
        {% generation %}{{ image_token }}{% endgeneration %}.";
    let tokenizer = load(&json!({"chat_template": template, "image_token": "<image>"}), &[]).unwrap();
    let template = tokenizer.chat_template().unwrap();
    let Rendering { text, generated } = apply(template, None);
    assert_eq!(text, "none calm 1971 <image>.");
    assert_eq!(generated.iter().map(|bytes| &text[bytes.clone()]).collect::<Vec<_>>(), ["<image>"]);
    assert!(apply(template, Some(&json!([{"name": "add"}]))).text.starts_with(r#"[{"name": "add"}]"#));
}

#[test]
fn the_template_for_tools_is_used_with_them_and_saved() {
    let files = [("chat_template.jinja", "plain"), ("additional_chat_templates/tool_use.jinja", "tools")];
    let original = load(&json!({}), &files).unwrap();
    let (folder, saved) = folder_with(&[]);
    original.save(folder.path()).unwrap();
    for tokenizer in [original, Tokenizer::load(&saved).unwrap()] {
        let template = tokenizer.chat_template().unwrap();
        assert_eq!([apply(template, None).text, apply(template, Some(&json!([]))).text], ["plain", "tools"]);
    }
}

#[test]
fn a_bad_template_loads_and_fails_when_rendered() {
    for (template, problem) in [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 'a' + messages[0].content }}", "undefined"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}", "does not end"),
    ] {
        assert_refused(render(&json!(template), &[], &[json!({"role": "user"})]), &["tokenizer_config.json", problem]);
    }
}
