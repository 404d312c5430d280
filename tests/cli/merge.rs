//! `hasten merge-weights`. The interoperability tests open its output with transformers.

use super::*;

fn merge(scratch: &Scratch, arguments: &str) -> Outcome {
    Outcome::of(hasten().current_dir(scratch.path("")).arg("merge-weights").args(arguments.split_whitespace()))
}

#[test]
fn a_split_and_sharded_checkpoint_becomes_the_model_that_its_run_saved() {
    let scratch = Scratch::new();
    let job =
        format!("{CHAT} --max-steps 2 --save-every 1 --num-processes 4 --tensor-parallel 2 --shard full --output out");
    scratch.finetune(&job).ends(0, &[]);
    assert_eq!(merge(&scratch, "out/checkpoints plain --json").json()["step"], 2);
    assert!(scratch.weights("plain") == scratch.weights("out"));
    assert_eq!(scratch.files("plain")["config.json"], std::fs::read(scratch.path("out/config.json")).unwrap());

    merge(&scratch, "out/checkpoints/step-1 --output plain").refused(&["--overwrite"]);
    merge(&scratch, "out/checkpoints/step-1 plain --overwrite --model qwen3").refused(&["not the model"]);
    merge(&scratch, "out other").refused(&["already a plain model"]);
    std::fs::remove_file(scratch.path("out/checkpoints/step-1/rank-00003.safetensors")).unwrap();
    merge(&scratch, "out/checkpoints/step-1 plain --overwrite").refused(&["is missing"]);
    assert!(scratch.weights("plain") == scratch.weights("out"));
}

#[test]
#[ignore = "slow: .ci/long-checks runs it"]
fn an_adapter_and_its_checkpoint_become_a_model_with_the_adapter_s_loss() {
    for job in [CHAT, TRANSLATE] {
        let scratch = Scratch::new();
        scratch
            .finetune(&format!("{job} --lora-rank 2 --lr 0.05 --max-steps 3 --save-every 3 --output out"))
            .ends(0, &[]);
        merge(&scratch, "out merged").ends(0, &[]);
        merge(&scratch, "out/checkpoints/step-3 of-checkpoint").ends(0, &[]);
        assert_eq!(scratch.files("merged"), scratch.files("of-checkpoint"));
        merge(&scratch, "out out --overwrite").refused(&["a model that the merge reads"]);
        merge(&scratch, "out out/checkpoints/step-3/inside").refused(&["in a checkpoint"]);
        let loss = |model: &str| {
            let once = format!("{job} {model} --dropout 0 --max-steps 1 --output scored --overwrite");
            scratch.finetune(&once).ends(0, &[]);
            scratch.metric("scored", "loss")
        };
        let adapted = loss("model=out");
        assert_close(&loss("model=merged"), &adapted, 1e-5);
        assert!(loss("")[0] > adapted[0] + 0.05);
    }
}

#[test]
fn finetune_and_merge_write_shards_in_place_of_an_earlier_models_files() {
    let scratch = Scratch::new();
    let job = format!("{CHAT} --max-steps 1 --save-every 1 --output out");
    scratch.finetune(&format!("{job} --max-shard-size 10kB")).ends(0, &[]);
    assert!(scratch.has("out/model.safetensors.index.json") && !scratch.has("out/model.safetensors"));

    merge(&scratch, "out/checkpoints plain").ends(0, &[]);
    assert!(scratch.has("plain/model.safetensors") && scratch.weights("plain") == scratch.weights("out"));
    merge(&scratch, "out/checkpoints plain --overwrite --max-shard-size 10kB").ends(0, &[]);
    assert_eq!(scratch.read("plain/model.safetensors.index.json"), scratch.read("out/model.safetensors.index.json"));
    assert!(scratch.files("plain").keys().all(|name| !name.starts_with("model.safetensors") || name.contains("index")));
    merge(&scratch, "out/checkpoints other --max-shard-size 0").refused(&["a size such as"]);
}
