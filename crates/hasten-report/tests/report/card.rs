use hasten_report::{Sample, Score, Summary};

#[test]
fn a_translators_card_shows_its_languages_and_scores_but_no_samples() {
    let summary = Summary {
        base_model: "facebook/nllb-200-distilled-600M".into(),
        base_is_on_hub: true,
        task: "seq2seq".into(),
        source_language: Some("fra_Latn".into()),
        target_language: Some("eng_Latn".into()),
        scores: vec![Score { name: "bleu".into(), before: Some(20.0), after: 31.256 }],
        samples: vec![Sample { input: "secret".into(), after: "secret".into(), ..Sample::default() }],
        ..Summary::default()
    };
    let card = summary.model_card();
    for part in [
        "---\nlibrary_name: transformers\nbase_model: \"facebook/nllb-200-distilled-600M\"\n",
        "pipeline_tag: translation\ntags:\n- hasten\n---\n",
        "src_lang=\"fra_Latn\"",
        "forced_bos_token_id=tokenizer.convert_tokens_to_ids(\"eng_Latn\")",
        "| BLEU | 20.00 | 31.26 |",
    ] {
        assert!(card.contains(part), "{part} is not in {card}");
    }
    assert!(!card.contains("secret"));
}

#[test]
fn an_adapters_card_names_no_local_folder() {
    let (base_model, data) = ("/private/base/".into(), "/private/chat.jsonl".into());
    let card = Summary { base_model, data, task: "causal".into(), is_adapter: true, ..Summary::default() }.model_card();
    assert!(card.contains("library_name: peft") && card.contains("AutoPeftModelForCausalLM.from_pretrained"));
    assert!(!card.contains("base_model") && !card.contains("private"), "{card}");
}

#[test]
fn users_text_stays_text_in_yaml_python_and_markdown() {
    let text = "\"\\\n---\n```\u{2028}<b>|[x]";
    let facts = vec![(text.into(), text.into())];
    let summary = Summary {
        base_model: text.into(),
        base_is_on_hub: true,
        prefix: Some(text.into()),
        facts,
        ..Summary::default()
    };
    let card = summary.model_card();
    let (quoted, cell) = (r#""\"\\\n---\n```\u2028<b>|[x]""#, r#""\\ --- \`\`\` &lt;b&gt;\|\[x\]"#);
    for line in
        [format!("base_model: {quoted}"), format!("text = {quoted} + \"Your text\""), format!("| {cell} | {cell} |")]
    {
        assert!(card.lines().any(|found| found == line), "{line} is not in {card}");
    }
    for fence in ["---", "```"] {
        assert_eq!(card.lines().filter(|line| line.starts_with(fence)).count(), 2);
    }
}
