use std::collections::BTreeSet;

use hasten_report::Summary;
use hasten_report::scores::{ClassScores, exact_match};
use serde_json::Value;

fn names(count: usize) -> Vec<String> {
    (0..count).map(|class| format!("class {class}")).collect()
}

fn summary(scores: &ClassScores) -> Summary {
    Summary { class_scores: Some(scores.clone()), ..Summary::default() }
}

/// The cases are from `tests/python/make_class_scores.py`.
#[test]
fn the_scores_of_classes_equal_scikit_learns() {
    for case in serde_json::from_str::<Vec<Value>>(include_str!("../class_scores.json")).unwrap() {
        let names = names(case["classes"].as_u64().unwrap() as usize);
        let lists = [&case["predicted"], &case["expected"]];
        let (scores, exact) = if case["expected"][0].is_array() {
            let [predicted, expected]: [Vec<BTreeSet<usize>>; 2] =
                lists.map(|list| serde_json::from_value(list.clone()).unwrap());
            (ClassScores::multi_label(&names, &predicted, &expected), exact_match(&predicted, &expected))
        } else {
            let [predicted, expected]: [Vec<usize>; 2] =
                lists.map(|list| serde_json::from_value(list.clone()).unwrap());
            (ClassScores::single_label(&names, &predicted, &expected), exact_match(&predicted, &expected))
        };
        let is_close = |ours: f64, theirs: &Value| (ours - theirs.as_f64().unwrap()).abs() < 1e-12;
        for (name, ours) in [("micro_f1", scores.micro_f1()), ("macro_f1", scores.macro_f1()), ("exact_match", exact)] {
            assert!(is_close(ours, &case[name]), "{name} is {ours} for {case}");
        }
        let json = scores.to_json();
        assert_eq!(json["confusion_matrix"], case["confusion_matrix"]);
        for (index, class) in json["per_class"].as_array().unwrap().iter().enumerate() {
            for name in ["precision", "recall", "f1", "support"] {
                assert!(is_close(class[name].as_f64().unwrap(), &case[name][index]), "{class} for {case}");
            }
        }
    }
}

#[test]
fn labels_stay_text_in_the_page_the_card_and_the_terminal() {
    // A matrix as a table, and as a picture with a list of mistakes.
    for count in [3, 40] {
        let names: Vec<_> = (0..count).map(|class| format!("<script>\"|*\u{1b}[2J\n\u{202e}{class}")).collect();
        let expected: Vec<_> = (0..count).collect();
        let scores = ClassScores::single_label(&names, &vec![0; count], &expected);
        let page = summary(&scores).html(&b""[..]);
        assert!(page.contains("&lt;script&gt;&#34;") && !page.contains("<script") && !page.contains('\u{1b}'));
        assert!(summary(&scores).model_card().contains("| &lt;script&gt;\"\\|\\* \\[2J "));
        let text = scores.to_string();
        assert!(text.contains(r"*\u001b[2J\u000a\u202e1") && !text.contains(['\u{1b}', '\u{202e}']), "{text}");
    }
}

#[test]
fn many_classes_show_their_weakest_and_their_commonest_mistakes() {
    let expected: Vec<_> = (0..6000).map(|example| example % 2000).collect();
    let predicted: Vec<_> = expected.iter().map(|class| if *class == 1234 { 7 } else { *class }).collect();
    let scores = ClassScores::single_label(&names(2000), &predicted, &expected);

    let text = scores.to_string();
    assert!(text.lines().count() < 50 && text.lines().nth(2).unwrap().ends_with("class 1234"), "{text}");
    assert!(text.ends_with("3  class 1234 → class 7"), "{text}");
    let page = summary(&scores).html(&b""[..]);
    assert!(page.contains("class 1999") && page.len() < 500_000, "{}", page.len());
    assert!(summary(&scores).model_card().contains("The 30 of 2000 classes"));
    let json = scores.to_json();
    assert!(json["confusion_matrix"].is_null());
    assert_eq!(json["mistakes"], serde_json::json!([{ "expected": "class 1234", "predicted": "class 7", "count": 3 }]));
}
