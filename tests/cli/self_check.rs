//! `hasten test`.

use super::*;

fn statuses(report: &Value) -> BTreeMap<&str, &str> {
    let checks = report["checks"].as_array().unwrap().iter();
    checks.map(|check| (check["name"].as_str().unwrap(), check["status"].as_str().unwrap())).collect()
}

fn command(options: &str) -> Command {
    let mut command = hasten();
    command.args(["test", "--json"]).args(options.split_whitespace());
    command
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn every_check_passes_on_each_device_and_a_missing_precision_is_no_failure() {
    let fused = [
        "kernel variable-length attention",
        "kernel attention with dropout",
        "kernel matmul into fp32",
        "kernel grouped matmul",
    ];
    let on_h100 = match working("torch_version").split('.').take(2).collect::<Vec<_>>()[..] {
        ["2", "7" | "8"] => &fused[2..],
        ["2", "9"] => &fused[2..3],
        _ => &[],
    };
    for (options, count, unavailable) in [
        ("--device cpu", 25, Vec::new()),
        ("--device cuda --simulate", 33, on_h100.to_vec()),
        ("--device mps --simulate", 19, [&fused[..], &["precision fp8"]].concat()),
        (
            "--device hpu --simulate-card gaudi1",
            19,
            [&fused[..], &["precision fp16", "precision fp8", "kernel fused update"]].concat(),
        ),
    ] {
        let report = Outcome::of(&mut command(options)).json();
        let statuses = statuses(&report);
        let expected = |name: &str| if unavailable.contains(&name) { "unavailable" } else { "passed" };
        assert!(statuses.len() == count && statuses.iter().all(|(name, status)| *status == expected(name)), "{report}");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_kernel_that_gives_wrong_results_fails_its_check() {
    let outcome = Outcome::of(
        command("--device cuda --simulate").env("HASTEN_SIMULATE_BROKEN", "aten::_flash_attention_backward"),
    );
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let failed: Vec<_> = statuses(&report).into_iter().filter(|(_, status)| *status == "failed").collect();
    assert_eq!((outcome.status, failed), (Some(1), vec![("kernel variable-length attention", "failed")]));
}

#[test]
fn a_device_that_cannot_train_fails_with_a_report() {
    let outcome = Outcome::of(&mut command("--device xpu --simulate-memory 100kB"));
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!((outcome.status, &report["passed"]), (Some(1), &false.into()));
    assert_eq!((statuses(&report)["operators"], statuses(&report)["training T5"]), ("passed", "failed"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn two_processes_check_their_collectives() {
    for (options, backend, carrier) in [
        ("--device cpu", "", "over gloo"),
        ("--device hpu --simulate", "", "over simulated hccl"),
        ("--device xpu --simulate", "gloo", "over gloo"),
    ] {
        let port = ports::free_port();
        let start = |rank| {
            let mut command = command(options);
            command.envs([("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_PORT", &port)]);
            command.envs([("MASTER_ADDR", "127.0.0.1"), ("HASTEN_BACKEND", backend)]);
            spawn(&mut command)
        };
        for (rank, process) in ["0", "1"].map(start).into_iter().enumerate() {
            let outcome = ended(process);
            assert_eq!(outcome.stderr.contains("through host memory"), !backend.is_empty() && rank == 0);
            let report = outcome.json();
            assert!(
                report["passed"] == true && report["checks"][0]["detail"].as_str().unwrap().contains(carrier),
                "{report}"
            );
        }
    }
}
