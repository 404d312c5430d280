use hasten_report::{Score, Summary};

fn page(metrics: &str) -> String {
    Summary::default().html(metrics.as_bytes())
}

/// The labels of the first plot's vertical axis, then those of its horizontal one.
fn labels(page: &str) -> String {
    let plot = page.split("</figure>").next().unwrap();
    let texts = plot.split("<text").skip(1).filter_map(|text| text.split(['>', '<']).nth(1));
    texts.collect::<Vec<_>>().join(" ")
}

#[test]
fn users_text_is_escaped_everywhere() {
    let text = || "<script>\"'&".to_owned();
    let summary = Summary {
        base_model: Some(text()),
        task: text(),
        prefix: Some(text()),
        source_language: Some(text()),
        target_language: Some(text()),
        facts: vec![(text(), text())],
        scores: vec![Score { name: text(), before: Some(f64::NAN), after: f64::INFINITY }],
        ..Summary::default()
    };
    let page = summary.html(&b""[..]);
    assert!(page.contains("&lt;script&gt;&#34;&#39;&amp;"));
    for absent in ["<script", "src=", "href=", "url(", "NaN", "<svg"] {
        assert!(!page.contains(absent), "{absent}");
    }
}

#[test]
fn a_change_is_judged_by_the_scores_direction() {
    for (name, verdict) in [("loss", Some("worse")), ("BLEU", Some("better")), ("length", None)] {
        let scores = vec![Score { name: name.into(), before: Some(1.0), after: 2.0 }];
        let page = Summary { scores, ..Summary::default() }.html(&b""[..]);
        assert_eq!(["better", "worse"].into_iter().find(|word| page.contains(&format!(">{word}<"))), verdict);
    }
}

#[test]
fn ticks_are_round_and_cover_both_losses() {
    let page =
        page("{\"step\":0,\"eval_loss\":2.3}\nnot JSON\n{\"step\":1,\"loss\":null}\n{\"step\":47,\"loss\":0.61}\n");
    assert_eq!(labels(&page), "0.5 1.0 1.5 2.0 2.5 0 10 20 30 40 Step");
    assert_eq!(page.matches("<circle").count(), 2);
}

#[test]
fn one_line_gives_a_plot_whatever_its_numbers() {
    for value in ["0", "2", "-3", "1e-300", "1e99", "-1e99"] {
        for step in [0, 1, u64::MAX] {
            let page = page(&format!(r#"{{"step":{step},"loss":{value},"tokens":{value},"seconds":0.5}}"#));
            assert_eq!(page.matches("<circle").count(), 2);
            assert!(!page.contains("NaN") && !page.contains("inf") && page.len() < 10_000, "{page}");
        }
    }
}

#[test]
fn a_long_run_gives_a_small_page_that_keeps_a_spike() {
    let line = |step| {
        let (loss, seconds) = (if step == 777 { 9 } else { 1 }, 1 + 2 * (step % 2));
        format!("{{\"step\":{step},\"loss\":{loss},\"tokens\":4000,\"seconds\":{seconds}}}\n")
    };
    let page = page(&(1..=100_000).map(line).collect::<String>());
    assert!(page.len() < 40_000, "{}", page.len());
    assert!(labels(&page).starts_with("0 2 4 6 8 10 0 20k 40k"), "{}", labels(&page));
    assert!(page.contains("2000 tokens per second overall"));
}
