//! Running a test again in a child for each simulated device, because a process has one accelerator.

use hasten::Accelerator;

/// Each device is its kind, and then variables.
#[expect(clippy::print_stdout, reason = "the test harness shows it on request")]
pub(crate) fn on(devices: &[&str], body: impl FnOnce(Accelerator)) {
    if std::env::var_os("IS_CHILD").is_some() {
        return body(Accelerator::from_env().unwrap());
    }
    for device in devices {
        let mut words = device.split(' ');
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child.args(["--include-ignored", "--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        // On one thread, because the tests run side by side.
        child.env("OMP_NUM_THREADS", "1");
        child.envs([("IS_CHILD", "1"), ("HASTEN_SIMULATE", "1"), ("HASTEN_PRECISION", "fp32")]);
        child.env("HASTEN_DEVICE", words.next().unwrap()).envs(words.filter_map(|word| word.split_once('=')));
        let output = child.output().unwrap();
        let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(stdout.contains("ok. 1 passed") && stderr.contains("is simulated"), "on {device}:\n{stdout}{stderr}");
        // The plain definition would run in its place, and the test would pass.
        assert!(!stderr.contains("failed its trial"), "on {device}:\n{stderr}");
        print!("{stdout}");
    }
}
