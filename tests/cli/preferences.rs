//! Preferences and ratings: the forms that their files have, the reference, and the held-out scores.

use serde_json::json;

use super::conversations::chat;
use super::*;

const PAIR: [&str; 2] = ["‹turn›user: a‹/s›‹turn›assistant: ⟦good‹/s›⟧", "‹turn›user: a‹/s›‹turn›assistant: ⟦bad‹/s›⟧"];

fn messages(turns: &[(&str, &str)]) -> Value {
    chat(turns)["messages"].clone()
}

fn turn(from: &str, value: &str) -> Value {
    json!({ "from": from, "value": value })
}

#[test]
fn each_form_of_a_preference_gives_the_same_pair() {
    let scratch = Scratch::new();
    let answer = |text| messages(&[("assistant", text)]);
    let whole_with = |question, text| messages(&[("user", question), ("assistant", text)]);
    let whole = |text| whole_with("a", text);
    let forms = [
        json!({ "prompt": "a", "chosen": "good", "rejected": "bad" }),
        json!({ "prompt": messages(&[("user", "a")]), "chosen": answer("good"), "rejected": answer("bad") }),
        json!({ "chosen": whole("good"), "rejected": whole("bad") }),
        json!({ "prompt": "a", "chosen": whole("good"), "rejected": whole("bad"), "messages": whole("good") }),
        json!({ "messages": whole("good"), "chosen": whole("good"), "rejected": whole("bad") }),
        json!({ "conversations": [turn("human", "a")], "chosen": turn("gpt", "good"), "rejected": turn("gpt", "bad") }),
        json!({ "instruction": "a", "input": "", "chosen": "good", "rejected": "bad" }),
        json!({ "prompt": "a", "chosen": whole_with(" a\n", "good"), "rejected": whole_with(" a\n", "bad") }),
        json!({ "Question": "a", "chosen_model": "m", "Chosen_Response": "good", "Rejected_Response": "bad" }),
    ];
    for form in forms {
        let outcome = scratch.dry_run(std::slice::from_ref(&form), "--model smollm2").ends(0, &["Objective: dpo"]);
        assert_eq!(scratch.spelled(outcome), PAIR, "{form}");
    }
    let named = [json!({ "q": "a", "x": "good", "y": "bad" })];
    assert_eq!(scratch.spelled(scratch.dry_run(&named, "--model smollm2 --source q --target x --rejected y")), PAIR);
    let listed = |outputs: &[&str]| json!({ "instruction": "a", "output": outputs });
    let as_dpo = "--model smollm2 --objective dpo";
    assert_eq!(scratch.spelled(scratch.dry_run(&[listed(&["good", "bad"])], as_dpo)), PAIR);
    scratch
        .dry_run(&[listed(&["good", "bad"]), listed(&["b", "c", "d"])], as_dpo)
        .refused(&["line 2 has more than two"]);
    scratch.write("pairs.csv", "Prompt;Chosen;Rejected\r\n\r\na;good;bad\r\n");
    assert_eq!(scratch.spelled(scratch.finetune("--model smollm2 --data pairs.csv --dry-run --json")), PAIR);
}

#[test]
fn what_both_answers_begin_with_is_their_prompt() {
    let scratch = Scratch::new();
    let texts = [json!({ "chosen": "sky is blue", "rejected": "sky is green" })];
    let outcome = scratch.dry_run(&texts, "--model smollm2").ends(0, &["the start that they share"]);
    assert_eq!(scratch.spelled(outcome), ["‹s›sky is ⟦blue‹/s›⟧", "‹s›sky is ⟦green‹/s›⟧"]);

    let whole = |text| messages(&[("user", "x"), ("assistant", "y"), ("user", "a"), ("assistant", text)]);
    let turns = [json!({ "prompt": "x", "chosen": whole("good"), "rejected": whole("bad") })];
    let earlier = "‹turn›user: x‹/s›‹turn›assistant: y‹/s›";
    assert_eq!(
        scratch.spelled(scratch.dry_run(&turns, "--model smollm2")),
        PAIR.map(|last| format!("{earlier}{last}"))
    );

    let unnamed = [json!({ "task": "name the colour", "chosen": "a blue", "rejected": "a green" })];
    scratch.dry_run(&unnamed, "--model smollm2").refused(&["none is known to be the prompt", "--source"]);
    scratch.dry_run(&unnamed, "--model smollm2 --source task").ends(0, &["`chosen` over `rejected` given `task`"]);
    let answer = |text| messages(&[("assistant", text)]);
    let elsewhere =
        [json!({ "context": messages(&[("user", "a")]), "chosen": answer("good"), "rejected": answer("bad") })];
    scratch.dry_run(&elsewhere, "--model smollm2").refused(&["do not follow one prompt", "--source"]);
    assert_eq!(scratch.spelled(scratch.dry_run(&elsewhere, "--model smollm2 --source context")), PAIR);
}

#[test]
fn a_pair_that_teaches_nothing_is_counted_and_a_bad_one_is_named() {
    let scratch = Scratch::new();
    let pair = |chosen: &str, rejected: &str| json!({ "prompt": "a", "chosen": chosen, "rejected": rejected });
    let rows = [pair("good", "bad"), pair("same", "same"), pair("good", " ")];
    let report = scratch.dry_run(&rows, "--model smollm2").ends(0, &["the two answers are the same"]).json();
    assert_eq!([&report["examples"], &report["skipped"]], [1, 2]);
    let rows = [pair("good", "bad"), json!({ "prompt": "a", "chosen": "good" })];
    scratch.dry_run(&rows, "--model smollm2").refused(&["line 2 has no `rejected`"]);
    let rows = [json!({ "chosen": "It is good", "rejected": "It is bad" }), pair("It is good", "It is bad")];
    scratch.dry_run(&rows, "--model smollm2").refused(&["line 2 has `prompt`, which the first record lacks"]);
    scratch.finetune(&format!("{CHAT} --objective dpo --dry-run")).refused(&["--rejected COLUMN"]);
}

#[test]
fn each_form_of_a_rating_is_for_kto() {
    let scratch = Scratch::new();
    let sharegpt = [turn("human", "a"), turn("gpt", "bad")];
    let forms = [
        json!({ "prompt": "a", "completion": "bad", "label": false }),
        json!({ "prompt": "a", "completion": "bad", "Label": "FALSE" }),
        json!({ "prompt": messages(&[("user", "a")]), "completion": messages(&[("assistant", "bad")]), "label": 0 }),
        json!({ "conversations": sharegpt, "kto_tag": false }),
        json!({ "instruction": "a", "output": "bad", "kto_tag": false }),
    ];
    for form in forms {
        let outcome = scratch.dry_run(std::slice::from_ref(&form), "--model smollm2");
        assert_eq!(scratch.spelled(outcome.ends(0, &["Objective: kto", "0 good, 1 bad"])), [PAIR[1]], "{form}");
    }

    let longer = messages(&[("user", "x"), ("assistant", "y"), ("user", "a"), ("assistant", "bad")]);
    let outcome = scratch.dry_run(&[json!({ "messages": longer, "label": false })], "--model smollm2");
    assert_eq!(scratch.spelled(outcome), [format!("‹turn›user: x‹/s›‹turn›assistant: y‹/s›{}", PAIR[1])]);
    let pair = [json!({ "prompt": "a", "chosen": "good", "rejected": "bad" })];
    assert_eq!(
        scratch.spelled(scratch.dry_run(&pair, "--model smollm2 --objective kto").ends(0, &["1 good, 1 bad"])),
        PAIR
    );
    let rated = |label: Value| json!({ "prompt": "a", "completion": "b", "label": label });
    scratch.dry_run(&[rated(json!(1)), rated(json!(4))], "--model smollm2").refused(&["line 2 has \"4\" in `label`"]);
}

#[test]
fn each_preference_objective_raises_the_held_out_accuracy_and_margin() {
    let scratch = Scratch::new();
    for objective in ["dpo", "orpo", "kto"] {
        let data = "--data preferences.jsonl --eval-data preferences.jsonl --eval-every 20 --batch-size 16";
        let flags = format!("--model smollm2 {data} --objective {objective} --beta 1 --lr 0.01 --max-steps 8");
        let report = scratch.finetune(&format!("{flags} --output {objective} --json")).json();
        assert_eq!(report["objective"], objective);
        for name in ["reward_accuracy", "reward_margin"] {
            assert!(report["after"][name].as_f64() > report["before"][name].as_f64(), "{report}");
            assert_eq!(scratch.metric(objective, name).len(), 8);
        }
    }
    assert_eq!(scratch.metric("dpo", "eval_reward_accuracy")[0].to_bits(), 0.5_f64.to_bits());
}

#[test]
fn the_reference_is_the_model_as_the_run_began() {
    let scratch = Scratch::new();
    let job = "--data preferences.jsonl --batch-size 4 --lr 0.01 --lr-schedule constant --warmup-steps 0";
    let fresh = format!("{job} --model smollm2 --lora-rank 2 --max-steps 2");
    scratch.finetune(&format!("{fresh} --output fresh")).ends(0, &["with the adapter off"]);
    // Turning off an adapter that has been trained, or that trains the head, would not give the start.
    for (name, model) in [("continued", "fresh"), ("with-head", "smollm2 --lora-rank 2 --lora-modules-to-save lm_head")]
    {
        let flags = format!("{job} --model {model} --max-steps 2 --output {name}");
        scratch.finetune(&flags).ends(0, &["computing its log-probabilities once, for 2 steps"]);
        assert_close(&scratch.metric(name, "loss")[..1], &[2_f64.ln()], 1e-5);
    }

    // A run that is made longer needs the reference for pairs that its checkpoint never saw.
    let full = format!("{job} --model smollm2 --save-every 2 --resume");
    scratch.finetune(&format!("{full} --max-steps 6 --output unbroken")).ends(0, &[]);
    scratch.finetune(&format!("{full} --max-steps 2 --output longer")).ends(0, &[]);
    scratch.finetune(&format!("{full} --max-steps 6 --output longer")).ends(0, &["Resuming after step 2"]);
    assert_eq!(scratch.curve("longer"), scratch.curve("unbroken"));
}

#[test]
fn a_pairs_prompt_is_computed_once() {
    let scratch = Scratch::new();
    let pair = json!({ "prompt": "a long question ".repeat(12), "chosen": "yes", "rejected": "no" });
    scratch.write("long.jsonl", pair.to_string());
    let bytes = |flags: &str| {
        let job = "--model mistral --data long.jsonl --max-steps 3 --device cuda --simulate --output out --overwrite";
        scratch.finetune(&format!("{job} {flags}")).ends(0, &[]);
        let so_far = scratch.metric("out", "simulated/bytes");
        so_far[2] - so_far[1]
    };
    // Dropout gives each answer's prompt its own masks, and so keeps them apart.
    let [shared, apart] = [bytes(""), bytes("--dropout 1e-9")];
    assert!(shared < 0.85 * apart, "{shared} bytes with the prompt shared, and {apart} without");
}
