//! `HASTEN_PROFILE`.

use super::*;

/// The CPU's AdamW is no operator, and so is not in a trace.
const OPTIONS: &str = "--batch-size 2 --optimizer sgd";

fn profiled(scratch: &Scratch, trace: &str, arguments: &str) -> Outcome {
    Outcome::of(scratch.command(&format!("{CHAT} {OPTIONS} {arguments}")).env("HASTEN_PROFILE", trace))
}

/// How many times a trace shows the optimizer's kernel, which each step calls alike.
fn updates(scratch: &Scratch, trace: &str) -> usize {
    let trace: Value = serde_json::from_slice(&std::fs::read(scratch.path(trace)).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    events.iter().filter(|event| event["cat"] == "cpu_op" && event["name"] == "aten::_fused_sgd_").count()
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn one_step_is_traced_and_the_run_is_unchanged() {
    for device in ["--device cpu", "--device cuda --simulate"] {
        let scratch = Scratch::new();
        for steps in [2, 4] {
            let arguments = format!("{device} --max-steps {steps} --lr-schedule constant --output traced-{steps}");
            profiled(&scratch, &format!("{steps}.json"), &arguments).ends(0, &["the trace of step 2 is in"]);
        }
        assert!(updates(&scratch, "2.json") > 0);
        assert_eq!(updates(&scratch, "4.json"), updates(&scratch, "2.json"));

        let plain = format!("{CHAT} {OPTIONS} {device} --max-steps 4 --lr-schedule constant --output plain");
        scratch.finetune(&plain).ends(0, &[]);
        assert_close(&scratch.curve("traced-4"), &scratch.curve("plain"), 0.0);
    }
}

#[test]
fn a_run_of_one_step_has_none_to_trace() {
    let scratch = Scratch::new();
    profiled(&scratch, "trace.json", "--max-steps 1 --output out").ends(0, &["Warning: HASTEN_PROFILE"]);
    assert!(!scratch.path("trace.json").exists());
}

#[test]
fn a_trace_that_cannot_be_written_is_refused_before_the_first_step() {
    let scratch = Scratch::new();
    for trace in ["absent/trace.json", "."] {
        let outcome = profiled(&scratch, trace, "--max-steps 2 --output out").ends(2, &["HASTEN_PROFILE"]);
        assert!(!outcome.stderr.contains("step 1/2"), "{}", outcome.stderr);
    }
}
