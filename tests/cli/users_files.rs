//! The output folder keeps the user's files and edits, and shows none of their rows or paths.

use std::os::unix::fs::symlink;

use super::*;

const JOB: &str = "--model smollm2 --data chat.jsonl --batch-size 4 --max-steps 2 --lr 0.01 --output out";

impl Scratch {
    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes a file, and any folders that lead to it.
    pub(crate) fn plant(&self, name: &str, content: &str) -> &Self {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.write(name, content)
    }

    /// Gives the file's new content.
    fn append(&self, name: &str, text: &str) -> String {
        let content = self.read(name) + text;
        self.write(name, &content);
        content
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }
}

#[test]
fn edits_stay_when_a_run_is_resumed_or_overwritten() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --save-every 2");
    scratch.finetune(&job).ends(0, &[]);
    scratch.write("out/added_tokens.json", "{}");
    let names = ["README.md", "report.html", "generation_config.json", "tokenizer_config.json", "added_tokens.json"];
    let edits = names.map(|name| scratch.append(&format!("out/{name}"), "\n \n"));
    for again in ["--resume", "--resume max_steps=4", "--overwrite max_steps=3"] {
        scratch.finetune(&format!("{job} {again}")).ends(0, &[]);
        assert_eq!(names.map(|name| scratch.read(&format!("out/{name}"))), edits, "{again}");
    }
    assert!(scratch.read("out/README.hasten.md").contains("3 of 4 examples"));
    assert!(scratch.read("out/report.hasten.html").contains("3 of 4 examples"));

    // Another model's files need the names.
    scratch.finetune(&format!("{job} --overwrite model=qwen2")).ends(0, &["kept as out/generation_config.json.bak"]);
    assert_eq!(scratch.read("out/generation_config.json.bak"), edits[2]);
    assert_eq!(scratch.read("out/added_tokens.json.bak"), edits[4]);
    assert_eq!(scratch.read("out/tokenizer_config.json"), scratch.read("qwen2/tokenizer_config.json"));
    assert!(!scratch.has("out/config.json.bak") && !scratch.has("out/model.safetensors.bak"));
}

#[test]
fn files_and_links_with_the_names_of_hastens_stay() {
    let scratch = Scratch::new();
    scratch.plant("out/report.html", "my report").plant("out/metrics.previous.jsonl", "my old metrics");
    scratch.write("linked.txt", "mine");
    for name in ["README.md", "metrics.jsonl", "model.safetensors"] {
        symlink("../linked.txt", scratch.path("out").join(name)).unwrap();
    }
    symlink("../absent.html", scratch.path("out/report.hasten.html")).unwrap();
    for _ in 0..3 {
        scratch.finetune(&format!("{JOB} --overwrite")).ends(0, &["this run writes neither"]);
    }
    assert_eq!(scratch.read("linked.txt"), "mine");
    assert_eq!(scratch.read("out/report.html"), "my report");
    assert_eq!(scratch.read("out/metrics.previous.jsonl.bak"), "my old metrics");
    for link in ["README.md", "report.hasten.html", "metrics.previous.jsonl.bak2", "model.safetensors.bak"] {
        assert!(scratch.path("out").join(link).is_symlink(), "{link}");
    }
    assert!(!scratch.has("absent.html"));
}

#[test]
fn edited_metrics_and_weights_are_kept_aside() {
    let scratch = Scratch::new();
    let job = format!("{JOB} --save-every 2 --resume");
    scratch.finetune(&job).ends(0, &[]);
    let metrics = format!("# my first run\n{}", scratch.read("out/metrics.jsonl"));
    scratch.write("out/metrics.jsonl", &metrics).write("out/model.safetensors", "my weights");
    scratch.finetune(&format!("{job} max_steps=3")).ends(0, &[]);
    assert_eq!(scratch.read("out/metrics.jsonl.bak"), metrics);
    assert_eq!(scratch.read("out/model.safetensors.bak"), "my weights");
    assert_eq!(scratch.metric("out", "step"), [1.0, 2.0, 3.0]);

    // An edit that leaves each line well formed.
    let metrics = scratch.read("out/metrics.jsonl").replacen("\"loss\"", "\"note\":\"spike\",\"loss\"", 1);
    scratch.write("out/metrics.jsonl", &metrics);
    scratch.finetune(&format!("{JOB} --overwrite")).ends(0, &[]);
    assert_eq!(scratch.read("out/metrics.previous.jsonl"), metrics);
}

#[test]
fn files_among_the_checkpoints_that_hasten_did_not_write_stay() {
    let scratch = Scratch::new();
    let mine = ["step-2/model.pt", "step-5/model.pt", "step-9/manifest.json", "previous/step-1/notes.txt", "best.pt"];
    for name in mine {
        scratch.plant(&format!("out/checkpoints/{name}"), "mine");
    }
    let job = format!("{JOB} --save-every 1 --keep-checkpoints 1");
    let steps = || hasten::Checkpoints::new(scratch.path("out/checkpoints")).steps().unwrap();
    scratch.finetune(&job).ends(0, &[]);
    scratch.finetune(&format!("{job} --resume max_steps=3")).ends(0, &["Resuming after step 2"]);
    assert_eq!(steps(), [3]);
    scratch.write("out/checkpoints/step-3/notes.txt", "mine");
    scratch.finetune(&format!("{job} --overwrite")).ends(0, &[]);
    assert_eq!(steps(), [2]);
    for name in mine.into_iter().chain(["step-3/notes.txt"]) {
        assert_eq!(scratch.read(&format!("out/checkpoints/{name}")), "mine");
    }
    assert!(!scratch.has("out/checkpoints/previous/step-3"));
    hasten::Checkpoint::open(scratch.path("out/checkpoints/step-2")).unwrap();
}

#[test]
fn a_folder_with_no_record_loses_only_the_weights_that_were_to_be_replaced() {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{JOB} --save-every 2")).ends(0, &[]);
    std::fs::remove_file(scratch.path("out/.hasten-record.json")).unwrap();
    let card = scratch.read("out/README.md");
    let config = scratch.append("out/config.json", " ");
    scratch
        .write("out/report.html", r#"<p class="brand">hasten report</p><p>Fine-tuned on <b>/home/rows.jsonl</b></p>"#);
    scratch.finetune(&format!("{JOB} --resume max_steps=3")).ends(0, &["Resuming after step 2", "before you publish"]);
    assert_eq!(scratch.read("out/README.md"), card);
    assert_eq!(scratch.read("out/config.json.bak"), config);
    for name in ["model.safetensors.bak", "tokenizer.json.bak", "metrics.jsonl.bak"] {
        assert!(!scratch.has(&format!("out/{name}")), "{name}");
    }
}

#[test]
fn merge_weights_keeps_edits_too() {
    let scratch = Scratch::new();
    scratch.finetune(&format!("{JOB} --lora-rank 2")).ends(0, &[]);
    scratch.run("merge-weights out plain").ends(0, &[]);
    let config = scratch.append("plain/config.json", " ");
    scratch.run("merge-weights out plain --overwrite").ends(0, &["stays as it is"]);
    assert_eq!(scratch.read("plain/config.json"), config);
    scratch.run("merge-weights out plain --overwrite --dtype bf16").ends(0, &[]);
    assert_eq!(scratch.read("plain/config.json.bak"), config);
}

/// Starts a job, and stops its process once it has logged a step.
fn paused(scratch: &Scratch, job: &str) -> Child {
    let mut process = spawn(&mut scratch.command(job));
    scratch.wait_for_steps("out", 1, &mut process);
    signal(&process, Signal::STOP);
    process
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_job_whose_folder_was_removed_and_reused_saves_aside() {
    for saves in ["--save-every 0", "--save-every 30"] {
        let scratch = Scratch::new();
        let first = paused(&scratch, &format!("{JOB} {saves} max_steps=80"));
        std::fs::remove_dir_all(scratch.path("out")).unwrap();
        let second = scratch.finetune(&format!("{JOB} model=qwen2"));
        let files = scratch.files("out");
        signal(&first, Signal::CONT);
        second.ends(0, &[]);
        let stderr = ended(first).ends(1, &["no longer the folder", "The trained model is in"]).stderr;
        assert!(scratch.files("out") == files);

        let aside = stderr.split_whitespace().find(|word| word.contains("hasten-rescued-")).unwrap();
        assert_eq!(scratch.metric(aside, "step").len(), 80);
        assert!(scratch.has(&format!("{aside}/model.safetensors")) && scratch.has(&format!("{aside}/README.md")));
        assert_eq!(scratch.has(&format!("{aside}/checkpoints/step-60")), saves.ends_with("30"));
    }
}

#[test]
fn a_job_whose_folder_was_only_removed_makes_it_again_with_all_its_metrics() {
    let scratch = Scratch::new();
    let job = paused(&scratch, &format!("{JOB} max_steps=80"));
    std::fs::remove_dir_all(scratch.path("out")).unwrap();
    signal(&job, Signal::CONT);
    ended(job).ends(0, &["is made again"]);
    assert_eq!(scratch.metric("out", "step").len(), 80);
}

#[test]
fn nothing_in_the_folder_holds_a_row_or_a_path_but_an_adapters_base() {
    let scratch = Scratch::new();
    let long = "secret words ".repeat(80_000);
    let rows =
        format!("{{\"fr\": \"secret source\", \"en\": \"secret target\"}}\n{{\"fr\": \"{long}\", \"en\": \"b\"}}\n");
    scratch.plant("secret-folder/secret-rows.jsonl", &rows).copy("t5", "secret-folder/secret-base");
    let [data, base] = ["rows.jsonl", "base"].map(|name| scratch.path(format!("secret-folder/secret-{name}")));
    let mut command = scratch.command(&format!("{JOB} --source fr --target en --max-length 16 --max-new-tokens 2"));
    command.arg(format!("model={}", base.display())).arg(format!("data={}", data.display()));
    Outcome::of(command.args(["--lora-rank=2", "--eval-data"]).arg(data)).ends(0, &["secret source"]);

    let files = scratch.files("out");
    let folder = scratch.0.path().to_str().unwrap();
    let telling = files.iter().filter(|(_, content)| {
        let text = String::from_utf8_lossy(content);
        text.contains("secret") || text.contains(folder)
    });
    assert_eq!(telling.map(|(name, _)| name).collect::<Vec<_>>(), ["adapter_config.json"]);
    assert!(files["report.html"].len() < 20_000);

    scratch.edited("smollm2", "config.json", &serde_json::json!({ "_name_or_path": "/home/secret/model" }));
    scratch.finetune(&format!("{JOB} model=edited output=full")).ends(0, &[]);
    assert!(!scratch.read("full/config.json").contains("secret"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn a_run_never_reads_its_own_output_as_data() {
    for (data, output) in [(".", "out"), (".", "."), ("**/*.json*", "runs/a"), ("*.jsonl", ".")] {
        let scratch = Scratch::new();
        scratch.plant("project/rows.jsonl", &scratch.read("chat.jsonl"));
        let run = |arguments: String| {
            let mut command = scratch.hasten(&format!("{arguments} --model ../smollm2 --data {data} --json"));
            Outcome::of(command.current_dir(scratch.path("project")))
        };
        let job = format!("finetune --batch-size 4 --max-steps 2 --lr 0.01 --save-every 1 --output {output}");
        assert_eq!(run(job.clone()).json()["records"], 16);
        let resumed = run(format!("{job} --resume max_steps=3")).ends(0, &["output, which is skipped"]).json();
        assert_eq!([&resumed["records"], &resumed["resumed_from"]], [16, 2]);
        // As another run's folder is before its model is saved.
        for name in [".hasten-record.json", "model.safetensors"] {
            std::fs::remove_file(scratch.path("project").join(output).join(name)).unwrap();
        }
        assert_eq!(run(format!("{job} output=other --dry-run")).json()["records"], 16);
        assert_eq!(run("evaluate".to_owned()).json()["examples"], 16);
    }

    let scratch = Scratch::new();
    scratch.plant("out/metrics.jsonl", &scratch.read("chat.jsonl"));
    scratch.finetune(&format!("{JOB} data=out/metrics.jsonl")).refused(&["where the run writes its output"]);
    scratch.finetune(&format!("{JOB} data=out")).refused(&["only a model's or a run's output"]);
    scratch.plant("rows/chat.jsonl", &scratch.read("chat.jsonl"));
    let log = std::fs::File::create(scratch.path("rows/log.txt")).unwrap();
    assert_eq!(
        Outcome::of(scratch.command(&format!("{JOB} data=rows --dry-run --json")).stderr(log)).json()["records"],
        16
    );
}

#[test]
fn stray_files_of_another_model_are_kept_aside_and_do_not_change_this_one() {
    let scratch = Scratch::new();
    let strays = ["adapter_config.json", "pytorch_model.bin"];
    for name in strays {
        scratch.plant(&format!("out/{name}"), "mine");
        scratch.finetune(&format!("{JOB} --overwrite")).ends(0, &[&format!("kept as out/{name}.bak")]);
        assert_eq!(scratch.read(&format!("out/{name}.bak")), "mine");
        scratch.run("generate --model out --prompt a --max-new-tokens 1").ends(0, &[]);
        std::fs::remove_dir_all(scratch.path("out")).unwrap();
    }
    scratch.plant("out/checkpoints", "mine").finetune(JOB).refused(&["out/checkpoints is a file"]);
}

#[test]
fn a_merge_leaves_no_card_of_the_model_that_it_replaces() {
    let scratch = Scratch::new();
    scratch.finetune(JOB).ends(0, &[]);
    scratch.finetune(&format!("{JOB} --lora-rank 2 output=adapter")).ends(0, &[]);
    let report = scratch.append("out/report.html", "mine");
    scratch.run("merge-weights adapter out --overwrite").ends(0, &[]);
    assert!(!scratch.has("out/README.md"));
    assert_eq!(scratch.read("out/report.html"), report);
}

#[test]
fn a_path_in_the_base_model_s_tokenizer_config_is_left_out() {
    let scratch = Scratch::new();
    let paths = serde_json::json!({ "name_or_path": "/private/base", "special_tokens_map_file": "/private/map.json" });
    scratch.edited("smollm2", "tokenizer_config.json", &paths);
    scratch.finetune(&format!("{JOB} model=edited")).ends(0, &[]);
    assert!(!scratch.read("out/tokenizer_config.json").contains("private"));
}
