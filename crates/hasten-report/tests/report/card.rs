use hasten_report::{Score, Summary};

#[test]
fn a_translators_card_shows_its_languages_and_scores() {
    let summary = Summary {
        base_model: Some("facebook/nllb-200-distilled-600M".into()),
        task: "seq2seq".into(),
        source_language: Some("fra_Latn".into()),
        target_language: Some("eng_Latn".into()),
        scores: vec![Score { name: "bleu".into(), before: Some(20.0), after: 31.256 }],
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
}

#[test]
fn an_adapters_card_loads_the_folders_generation_config_if_there_is_one() {
    for has_generation_config in [false, true] {
        let summary = Summary { task: "causal".into(), is_adapter: true, has_generation_config, ..Summary::default() };
        let card = summary.model_card();
        assert!(card.contains("library_name: peft") && !card.contains("base_model:"), "{card}");
        assert_eq!(card.contains("GenerationConfig.from_pretrained(name)"), has_generation_config);
    }
}

#[test]
fn users_text_stays_text_in_yaml_python_and_markdown() {
    let text = "\"\\\n---\n```\u{2028}<b>|[x]";
    let facts = vec![(text.into(), text.into())];
    let summary = Summary { base_model: Some(text.into()), prefix: Some(text.into()), facts, ..Summary::default() };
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
