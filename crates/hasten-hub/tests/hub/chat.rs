//! Chat templates.

use hasten_hub::Result;
use serde_json::{Value, json};

use crate::assert_refused;
use crate::tokenizers::load;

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
fn tools_are_none_unless_given() {
    let config = json!({"chat_template": "{{ 'none' if tools is none else tools | tojson }}"});
    let tokenizer = load(&config, &[]).unwrap();
    let template = tokenizer.chat_template().unwrap();
    assert_eq!(template.render(&[], false).unwrap(), "none");
    assert_eq!(
        template.render_with_tools(&[], Some(&json!([{"name": "add"}])), false).unwrap(),
        r#"[{"name": "add"}]"#
    );
}

#[test]
fn a_bad_template_loads_and_fails_when_rendered() {
    for (template, problem) in [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 'a' + messages[0].content }}", "undefined"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}", "fuel"),
    ] {
        assert_refused(render(&json!(template), &[], &[json!({"role": "user"})]), &["tokenizer_config.json", problem]);
    }
}
