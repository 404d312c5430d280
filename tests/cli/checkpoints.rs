//! Runs that are stopped, killed and resumed.

use super::*;

/// With dropout, and with an epoch's end every five steps.
const JOB: &str = "--model t5 --data fr-en.jsonl --source fr --target en --batch-size 10 --lr 0.01";

type Damage = dyn Fn(&Path);

impl Scratch {
    fn checkpoints(&self, folder: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(folder).join("checkpoints")).into_iter().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub(crate) fn copy(&self, from: impl AsRef<Path>, to: &str) {
        let mut copy = Command::new("cp");
        assert!(copy.arg("-RL").arg(self.path(from)).arg(self.path(to)).status().unwrap().success());
    }

    #[track_caller]
    fn assert_same_run(&self, folder: &str, unbroken: &str) {
        for key in ["step", "loss", "grad_norm", "lr", "tokens"] {
            assert_eq!(self.metric(folder, key), self.metric(unbroken, key), "{key}");
        }
        assert!(self.weights(folder) == self.weights(unbroken), "the weights differ");
    }
}

/// `KILLS` raises their number for the long checks.
#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one_to_the_bit() {
    let kills: usize = std::env::var("KILLS").map_or(4, |kills| kills.parse().unwrap());
    let mut random = std::iter::successors(Some(1_u64), |state| Some(state * 48_271 % 0x7fff_ffff)).skip(2);
    for (size, options) in [(1, "--precision fp16"), (2, "--shard full")] {
        let scratch = Scratch::new();
        let job = format!("{JOB} {options} --max-steps {} --keep-checkpoints 1", 12 * kills + 30);
        scratch.finetune(&format!("{job} --output unbroken --num-processes {size}")).ends(0, &[]);
        let job = format!("{job} --output out --save-every 1 --resume");
        let mut newest = 0;
        for kill in 0..kills {
            let mut ranks = scratch.start_ranks(&job, size);
            scratch.wait_for_steps("out", newest + 2, &mut ranks[0]);
            // A save follows each line of the metrics, so every other kill is aimed at one.
            let longest = if kill % 2 == 0 { 30_000 } else { 3_000 };
            std::thread::sleep(Duration::from_micros(random.next().unwrap() % longest));
            ranks.rotate_left(kill / 2 % size);
            for rank in &mut ranks {
                rank.kill().unwrap();
            }
            assert!(ranks.into_iter().map(ended).all(|outcome| !outcome.stderr.contains("damaged")));
            let steps = hasten::Checkpoints::new(scratch.path("out/checkpoints")).steps().unwrap();
            for step in &steps {
                assert_eq!(
                    hasten::Checkpoint::open(scratch.path(format!("out/checkpoints/step-{step}"))).unwrap().step(),
                    *step
                );
            }
            assert!(steps.last() > Some(&newest), "{steps:?} after step {newest}");
            newest = steps[steps.len() - 1];
        }
        scratch
            .finetune(&format!("{job} save_every=10 --num-processes {size}"))
            .ends(0, &[&format!("Resuming after step {newest}")]);
        scratch.assert_same_run("out", "unbroken");
        assert_eq!(scratch.checkpoints("out").len(), 1);
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_signal_saves_after_the_step_and_the_same_command_goes_on_from_there() {
    // An adapter's checkpoint must be found in the output folder, and not beside its base.
    for (processes, stop) in [(1, Signal::INT), (2, Signal::TERM)] {
        let scratch = Scratch::new();
        let job = format!("{JOB} --lora-rank 2 --max-steps 100 --num-processes {processes}");
        scratch.finetune(&format!("{job} --output unbroken")).ends(0, &[]);
        let mut process = spawn(&mut scratch.command(&format!("{job} --output out")));
        scratch.wait_for_steps("out", 2, &mut process);
        signal(&process, stop);
        ended(process).ends(128 + stop.as_raw(), &["was stopped by SIG", "--resume"]);
        assert_eq!(scratch.checkpoints("out"), [format!("step-{}", scratch.metric("out", "step").len())]);
        scratch.finetune(&format!("{job} --output out")).refused(&["--resume", "--overwrite"]);
        scratch.finetune(&format!("{job} --output out --resume")).ends(0, &[]);
        scratch.assert_same_run("out", "unbroken");
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_checkpoint_continues_the_same_curve_on_any_topology() {
    let scratch = Scratch::new();
    let job = "--model qwen3 --data chat.jsonl --batch-size 6 --lr 0.01 --max-steps 13 --save-every 7";
    let (sharded, grid) = ("--num-processes 2 --shard full", "--num-processes 4 --tensor-parallel 2 --shard optimizer");
    let on_cards = "--device hpu --simulate --precision fp32 --num-processes 2 --offload all";
    for (saved_on, resumed_on) in
        [(sharded, &["", "--num-processes 3 --shard full", grid, on_cards][..]), (grid, &["", grid])]
    {
        scratch.finetune(&format!("{job} {saved_on} --output saved --overwrite")).ends(0, &[]);
        for topology in resumed_on {
            scratch.copy("saved", "out");
            std::fs::remove_file(scratch.path("out/model.safetensors")).unwrap();
            let report = scratch.finetune(&format!("{job} {topology} --output out --resume --json")).json();
            assert_eq!(report["resumed_from"], 7);
            assert_close(&scratch.curve("out"), &scratch.curve("saved"), 1e-4);
            std::fs::remove_dir_all(scratch.path("out")).unwrap();
        }
    }
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn any_damage_is_caught_and_the_checkpoint_before_is_taken() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --max-steps 7 --save-every 2 --num-processes 2 --shard optimizer");
    scratch.finetune(&format!("{job} --output saved")).ends(0, &[]);
    assert_eq!(scratch.checkpoints("saved"), ["step-4", "step-6"]);
    let flip = |path: &Path, at: usize| {
        let mut bytes = std::fs::read(path).unwrap();
        bytes[at] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    let cut = |path: &Path| std::fs::write(path, &std::fs::read(path).unwrap()[..100]).unwrap();
    let damages: [(_, &Damage, _); 4] = [
        ("rank-00001.safetensors", &move |path| flip(path, 20_000), "does not match its checksum"),
        ("rank-00000.safetensors", &cut, "has 100 bytes"),
        ("rank-00001.safetensors", &|path| std::fs::remove_file(path).unwrap(), "is missing"),
        ("manifest.json", &|path| std::fs::remove_file(path).unwrap(), "is missing"),
    ];
    for (file, damage, words) in damages {
        scratch.copy("saved", "out");
        damage(&scratch.path("out/checkpoints/step-6").join(file));
        scratch
            .finetune(&format!("{job} --output out --resume"))
            .ends(0, &[&format!("step-6 is damaged: {file} {words}"), "after step 4"]);
        scratch.assert_same_run("out", "saved");
        hasten::Checkpoint::open(scratch.path("out/checkpoints/step-6")).unwrap();
        std::fs::remove_dir_all(scratch.path("out")).unwrap();
    }

    let manifest = scratch.path("saved/checkpoints/step-6/manifest.json");
    for at in (0..std::fs::read(&manifest).unwrap().len()).filter(|at| *at < 200 || at % 37 == 0) {
        flip(&manifest, at);
        let error = hasten::Checkpoint::open(manifest.parent().unwrap()).err().unwrap();
        assert!(error.to_string().contains("is damaged: manifest.json"), "byte {at}: {error}");
        flip(&manifest, at);
    }
    // A file that cannot be read for now may be whole, so its checkpoint is not passed over.
    std::fs::create_dir_all(scratch.path("saved/checkpoints/step-7/manifest.json")).unwrap();
    scratch.finetune(&format!("{job} --output saved --resume")).refused(&["cannot read the checkpoint"]);
    std::fs::remove_dir_all(scratch.path("saved/checkpoints/step-7")).unwrap();
    scratch
        .finetune(&format!("{job} --output saved --resume max_steps=6"))
        .refused(&["has reached step 7", "--overwrite"]);
    flip(&manifest, 300);
    cut(&scratch.path("saved/checkpoints/step-4/manifest.json"));
    scratch.finetune(&format!("{job} --output saved --resume")).refused(&["every checkpoint", "is damaged"]);
    assert_eq!(scratch.metric("saved", "step").len(), 7);
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_resume_refuses_another_model_data_or_order_and_notes_another_length() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --lora-rank 2 --batch-size 4 --max-steps 4 --save-every 2 --output out");
    scratch.finetune(&format!("{job} --resume")).ends(0, &["there is no checkpoint"]);
    let rows = std::fs::read_to_string(scratch.path("chat.jsonl")).unwrap();
    scratch.write("other.jsonl", rows.replacen("completion\": \"", "completion\": \"So ", 1));
    scratch.copy("smollm2", "nudged");
    let mut weights = std::fs::read(scratch.path("nudged/model.safetensors")).unwrap();
    weights[10_000] ^= 1;
    scratch.write("nudged/model.safetensors", weights);
    for (change, what) in [
        ("data=other.jsonl", "data"),
        ("prefix=Q:", "data"),
        ("model=nudged", "model"),
        ("lora_targets=q_proj", "model"),
        ("lora_alpha=1", "LoRA scale"),
        ("batch_size=2", "batch size"),
        ("seed=1", "seed"),
        ("optimizer=sgd", "optimizer"),
    ] {
        scratch.finetune(&format!("{job} --resume {change}")).refused(&[&format!("the {what} has changed")]);
    }
    scratch.finetune(&format!("{job} --resume max_steps=3")).refused(&["ends after 3 steps"]);

    // Neither the files' names nor the run's end are part of what it is.
    scratch.copy("smollm2", "moved");
    let last = scratch.metric("out", "loss")[3];
    assert_eq!(scratch.finetune(&format!("{job} --resume --json model=moved")).json()["loss"], last);
    scratch.finetune(&format!("{job} --resume max_steps=6")).ends(0, &["the number of steps was `4`"]);
    assert_eq!(scratch.metric("out", "step"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    scratch.finetune(&format!("{job} --overwrite max_steps=2")).ends(0, &[]);
    assert_eq!(scratch.checkpoints("out"), ["step-2"]);
}

#[test]
fn the_stored_checkpoint_of_each_format_resumes_and_a_newer_one_is_not_passed_over() {
    let scratch = Scratch::new();
    let resume = |folder: &str| {
        Outcome::of(hasten().current_dir(scratch.path(folder)).args(["finetune", "--config=job.yaml", "--resume"]))
    };
    for version in ["v1", "v2"] {
        scratch.copy(project(&format!("tests/stored/checkpoint-{version}")), version);
        let unbroken = scratch.curve(&format!("{version}/out"));
        resume(version).ends(0, &["Resuming after step 4"]);
        assert_close(&scratch.curve(&format!("{version}/out")), &unbroken, 1e-4);
    }

    scratch.copy("v1/out/checkpoints/step-4", "v1/out/checkpoints/step-5");
    let text = |checksum: &str| format!(r#"{{"format": "hasten-checkpoint", "version": 3, "sha256": "{checksum}"}}"#);
    let checksum = <sha2::Sha256 as sha2::Digest>::digest(text(&"0".repeat(64)));
    scratch.write("v1/out/checkpoints/step-5/manifest.json", text(&format!("{checksum:x}")));
    resume("v1").refused(&["format version 3", "Upgrade"]);
}
