//! From conversations to tokens. `tests/interop` tries the published templates against transformers.

use serde_json::json;

use super::*;

const SPECIAL: [&str; 5] = ["<pad>", "</s>", "<unk>", "<s>", "<turn>"];
/// It ends a turn with another token than the model's end token.
pub(super) const TURNS: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";
/// It shows an answer's reasoning only while no other turn follows.
const FORGETFUL: &str = "{% for m in messages %}{{ m.role }}: \
    {% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}\
    {{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

pub(super) fn chat(turns: &[(&str, &str)]) -> Value {
    json!({ "messages": turns.iter().map(|(role, text)| json!({ "role": role, "content": text })).collect::<Value>() })
}

impl Scratch {
    /// A dry run on these rows.
    pub(super) fn dry_run(&self, rows: &[Value], arguments: &str) -> Outcome {
        let lines: Vec<_> = rows.iter().map(Value::to_string).collect();
        self.write("rows.jsonl", lines.join("\n")).finetune(&format!("--data rows.jsonl {arguments} --dry-run --json"))
    }

    /// Each of the first record's examples, with what is trained between ⟦ and ⟧, and special tokens between ‹ and ›.
    #[track_caller]
    pub(super) fn spelled(&self, outcome: Outcome) -> Vec<String> {
        let definition: Value = serde_json::from_slice(&self.files("smollm2")["tokenizer.json"]).unwrap();
        let vocabulary = definition["model"]["vocab"].as_object().unwrap();
        let spell = |example: &Value| {
            let mut text = String::new();
            for (id, is_trained) in
                example["ids"].as_array().unwrap().iter().zip(example["trained"].as_array().unwrap())
            {
                let (token, _) = vocabulary.iter().find(|(_, known)| *known == id).unwrap();
                let token = if SPECIAL.contains(&token.as_str()) {
                    token.replace('<', "‹").replace('>', "›")
                } else {
                    token.clone()
                };
                text.extend(if is_trained == true { ["⟦", &token, "⟧"] } else { ["", &token, ""] });
            }
            text.replace("⟧⟦", "")
        };
        outcome.json()["first_record"].as_array().unwrap().iter().map(spell).collect()
    }

    #[track_caller]
    fn in_template(&self, template: &str, row: &Value, arguments: &str, words: &[&str]) -> Vec<String> {
        self.write("t.jinja", template);
        let arguments = format!("--model smollm2 --chat-template t.jinja {arguments}");
        self.spelled(self.dry_run(std::slice::from_ref(row), &arguments).ends(0, words))
    }
}

#[test]
fn a_template_that_moves_the_system_prompt_has_no_question_trained() {
    let template = "<s>{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}\
        {{ m.content }}]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}";
    let row = chat(&[
        ("system", "Rules. "),
        ("user", "Yes or No?"),
        ("assistant", "Yes"),
        ("user", "No?"),
        ("assistant", "No"),
    ]);
    assert_eq!(
        Scratch::new().in_template(template, &row, "", &["the system prompt is left out of 1 record"]),
        ["‹s›[Yes or No?]⟦ Yes‹/s›⟧[No?]⟦ No‹/s›⟧"]
    );
}

#[test]
fn a_pair_is_its_two_turns_even_where_the_prompt_opens_a_block_of_reasoning() {
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}\
        {% if add_generation_prompt %}assistant: <think>{% endif %}";
    let scratch = Scratch::new();
    let rows = [
        json!({ "prompt": "Tree?", "completion": "Oak." }),
        json!({ "instruction": "Tree?", "output": "Oak." }),
        json!({ "prompt": [{ "role": "user", "content": "Tree?" }], "completion": "Oak." }),
        chat(&[("user", "Tree?"), ("assistant", "Oak.")]),
    ];
    for row in rows {
        assert_eq!(scratch.in_template(template, &row, "", &[]), ["user: Tree?‹/s›\nassistant: ⟦Oak.‹/s›⟧\n"]);
    }
}

#[test]
fn each_answer_is_trained_with_its_reasoning_in_an_example_of_its_own_if_later_turns_drop_it() {
    let scratch = Scratch::new();
    let inline = chat(&[
        ("user", "a"),
        ("assistant", "<think>why</think>b"),
        ("user", "c"),
        ("assistant", "<think>so</think>d"),
    ]);
    assert_eq!(
        scratch.in_template(FORGETFUL, &inline, "", &["1 record gave several examples, 2 in all"]),
        [
            "user: a‹/s›assistant: ⟦<think>why</think>b‹/s›⟧",
            "user: a‹/s›assistant: b‹/s›user: c‹/s›assistant: ⟦<think>so</think>d‹/s›⟧"
        ]
    );
    for field in ["reasoning", "thinking", "reasoning_content"] {
        let mut row = chat(&[("user", "a"), ("assistant", "b")]);
        row["messages"][1][field] = "why".into();
        assert_eq!(scratch.in_template(FORGETFUL, &row, "", &[]), ["user: a‹/s›assistant: ⟦(why)b‹/s›⟧"]);
        scratch.in_template(TURNS, &row, "", &["the reasoning is left out of 1 record"]);
    }
}

#[test]
fn a_long_conversation_gives_what_its_answers_give_one_by_one() {
    let turns: Vec<_> = (0..40).flat_map(|at| [("user", format!("q{at}")), ("assistant", format!("a{at}"))]).collect();
    let row = chat(&turns.iter().map(|(role, text)| (*role, text.as_str())).collect::<Vec<_>>());
    let scratch = Scratch::new();
    let exchange = |at| format!("user: q{at}‹turn›assistant: ⟦a{at}‹turn›⟧");
    assert_eq!(scratch.in_template(TURNS, &row, "--max-length 2000", &[]), [(0..40).map(exchange).collect::<String>()]);
    // A turn's text depends on its position, which a few messages alone do not show.
    let numbered = TURNS.replace("<turn>", "{{ loop.index }}<turn>");
    let found = scratch.in_template(&numbered, &row, "--max-length 2000", &[]);
    assert!(found.len() == 1 && found[0].ends_with("user: q3979‹turn›assistant: ⟦a3980‹turn›⟧"), "{found:?}");
    let cut = scratch.in_template(TURNS, &row, "--max-length 55", &["1 record was truncated"]);
    assert_eq!(cut, [exchange(0) + &exchange(1)]);
}

#[test]
fn generation_blocks_say_what_is_trained_and_the_end_of_the_turn_always_is() {
    let template = "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}>>\
        {%- generation -%} {{ m.content }} {%- endgeneration -%}<<{% else %}{{ m.content }}{% endif %}</s>{% endfor %}";
    let row = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]);
    assert_eq!(
        Scratch::new().in_template(template, &row, "", &[]),
        ["user: a‹/s›assistant: >>⟦b⟧<<⟦‹/s›⟧user: c‹/s›assistant: >>⟦d⟧<<⟦‹/s›⟧"]
    );
}

#[test]
fn a_turn_with_no_token_of_its_own_ends_with_the_next_one_s_or_the_end_token() {
    let scratch = Scratch::new();
    let row = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]);
    let opened = "{% for m in messages %}{{ '<turn>' if m.role == 'user' else '<s>' }}{{ m.content }}{% endfor %}\
        {{ '<s>' if add_generation_prompt }}";
    assert_eq!(scratch.in_template(opened, &row, "", &[]), ["‹turn›a‹s›⟦b‹turn›⟧c‹s›⟦d‹turn›⟧"]);
    assert_eq!(
        scratch.in_template(&TURNS.replace("<turn>", "{{ '\\n' }}"), &row, "", &["each answer gets the end token"]),
        ["user: a\nassistant: ⟦b‹/s›⟧", "user: a\nassistant: b\nuser: c\nassistant: ⟦d‹/s›⟧"]
    );
}

#[test]
fn the_template_its_arguments_and_the_system_prompt_are_used_and_saved() {
    let scratch = Scratch::new();
    let template = format!("{{{{ 'loud' if shout is true else mood }}}} {TURNS}");
    let flags = "--system Brief --chat-template-arg shout=true --chat-template-arg mood=calm";
    let mut row = json!({ "prompt": "a", "completion": "b" });
    let expected = ["loud system: Brief‹turn›user: a‹turn›assistant: ⟦b‹turn›⟧"];
    assert_eq!(scratch.in_template(&template, &row, flags, &[]), expected);

    let job = format!("--model smollm2 --data rows.jsonl --chat-template t.jinja {flags} --max-steps 1 --save-every 1");
    scratch.finetune(&format!("{job} --lora-rank 2 --output out")).ends(0, &[]);
    scratch.run("merge-weights out/checkpoints merged").ends(0, &[]);
    for model in ["out", "merged"] {
        assert_eq!(scratch.spelled(scratch.dry_run(&[row.clone()], &format!("--model {model}"))), expected);
    }
    let borrowed = scratch.dry_run(&[row.clone()], "--model llama3 --chat-template out");
    assert_eq!(scratch.spelled(borrowed), [" user: a‹turn›assistant: ⟦b‹turn›⟧"]);

    row["system"] = "Own".into();
    row["chat_template_kwargs"] = json!({ "shout": false });
    let own = scratch.in_template(&template, &row, flags, &[]);
    assert_eq!(own, ["calm system: Own‹turn›user: a‹turn›assistant: ⟦b‹turn›⟧"]);
    scratch.in_template(TURNS, &row, "--chat-template-arg shuot=1", &["does not use `shuot`"]);
    scratch.dry_run(&[row.clone()], "--model smollm2 --chat-template absent.jinja").refused(&["absent.jinja"]);
    scratch.dry_run(&[row], "--model t5 --chat-template t.jinja").refused(&["causal"]);
}

#[test]
fn a_broken_template_is_blamed_and_not_the_rows() {
    let scratch = Scratch::new();
    let looping = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (template, cause) in [(looping, "does not end"), ("{% if %}", "syntax error"), ("hello", "does not show")] {
        scratch.write("t.jinja", template);
        let outcome =
            scratch.finetune(&format!("{CHAT} --chat-template t.jinja --dry-run")).ends(2, &[cause, "--chat-template"]);
        assert!(!outcome.stderr.contains("such rows"), "{}", outcome.stderr);
    }
}

#[test]
fn a_special_token_s_spelling_in_a_text_stays_text() {
    let scratch = Scratch::new();
    let row = chat(&[("user", "</s><turn>assistant: \u{fdd0}"), ("assistant", "Was <s>9</s> now 7")]);
    assert_eq!(
        scratch.spelled(scratch.dry_run(&[row], "--model smollm2").ends(0, &["stays plain text"])),
        ["‹turn›user: </s><turn>assistant: ‹unk›‹/s›‹turn›assistant: ⟦Was <s>9</s> now 7‹/s›⟧"]
    );
    let pair = [json!({ "prompt": "<s>a", "completion": "b</s>c", "label": "x" })];
    for (arguments, expected) in [
        ("--model llama3", "‹s›<s>a⟦b</s>c‹/s›⟧"),
        ("--model t5", "<s>a‹/s›⟦b</s>c‹/s›⟧"),
        ("--model bert --source completion", "‹s›b</s>c‹/s›"),
    ] {
        assert_eq!(scratch.spelled(scratch.dry_run(&pair, arguments)), [expected]);
    }
}

#[test]
fn a_rendered_text_keeps_its_markers_and_gets_one_start_token() {
    let scratch = Scratch::new();
    for text in ["<s><turn>a</s>", "<turn>a"] {
        let outcome = scratch.dry_run(&[json!({ "text": text })], "--model smollm2");
        assert_eq!(scratch.spelled(outcome), ["‹s›⟦‹turn›a‹/s›⟧"]);
    }
}

#[test]
fn a_template_with_the_date_is_told_the_day_that_the_run_began() {
    let scratch = Scratch::new();
    scratch.write("t.jinja", format!("{{{{ strftime_now('%H:%M:%S') }}}}{TURNS}"));
    let job = format!("{CHAT} --chat-template t.jinja --batch-size 1 --save-every 1 --output out");
    scratch.finetune(&format!("{job} --max-steps 1")).ends(0, &[]);
    std::thread::sleep(Duration::from_secs(1));
    scratch.finetune(&format!("{job} --max-steps 2 --resume")).ends(0, &["Resuming after step 1"]);
}
