//! A saved model opens as the one that was saved. The interoperability tests open it with transformers too.

use super::*;

fn saved(model: &Model) -> Folder {
    let folder = Folder(tempfile::tempdir().unwrap());
    model.save(folder.0.path()).unwrap();
    folder
}

#[test]
fn every_model_and_adapter_comes_back_with_the_same_logits() {
    for name in CHECKPOINTS {
        let model = Folder::of(name).load().unwrap();
        assert_eq!(logits(&saved(&model).load().unwrap()), logits(&model), "{name}");
    }
}

#[test]
fn only_a_head_of_its_own_is_stored() {
    for (name, has_head) in [("t5", false), ("flan-t5", true), ("smollm2", false), ("llama3", true)] {
        let folder = saved(&Folder::of(name).load().unwrap());
        let files = WeightFiles::open([folder.file("model.safetensors")]).unwrap();
        assert_eq!(files.shape("lm_head.weight").is_some(), has_head, "{name}");
    }
}

#[test]
fn copies_of_a_tied_table_are_one_parameter_under_any_of_its_names() {
    let folder = Folder::of("t5").edit_weights(|tensors| {
        let table = tensors.remove("shared.weight").unwrap();
        for name in ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"] {
            tensors.insert(name.to_owned(), table.clone());
        }
    });
    let model = folder.load().unwrap();
    let plain = Folder::of("t5").load().unwrap();
    assert_eq!(gradients(&accelerator(), &model, 8), gradients(&accelerator(), &plain, 8));
}

#[test]
fn the_config_states_the_saved_type_and_keeps_its_own_dropout() {
    assert_eq!(saved(&Folder::of("smollm2").load().unwrap()).json("config.json")["dtype"], "float32");
    assert_eq!(saved(&Folder::of("t5").load().unwrap()).json("config.json")["dropout_rate"], 0.1);
}

#[test]
fn a_large_model_is_saved_in_shards_that_replace_an_earlier_saves_files() {
    let model = Folder::of("mistral").load().unwrap();
    let folder = saved(&model);
    std::fs::write(folder.file("model-best.safetensors"), "the user's").unwrap();
    let weight_files = || {
        let names = std::fs::read_dir(&folder.0).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.starts_with("model") || name.starts_with('.')).collect();
        names.sort();
        names
    };
    let total_size: u64 = model.parameters().all().map(|parameter| parameter.bytes()).sum();

    // The embedding table is above the first limit, and gets a shard to itself.
    for max_shard_size in [4000, total_size - 1] {
        model.save_in_shards(&folder.0, max_shard_size).unwrap();
        assert_eq!(logits(&folder.load().unwrap()), logits(&model));
        assert_eq!(folder.json("model.safetensors.index.json")["metadata"]["total_size"], total_size);
        for name in weight_files().iter().filter(|name| name.contains("-of-")) {
            let shard = WeightFiles::open([folder.file(name)]).unwrap();
            let size: usize = shard.names().map(|name| 4 * shard.get(name).unwrap().numel()).sum();
            assert!(size as u64 <= max_shard_size || shard.names().count() == 1, "{name} has {size} bytes");
        }
    }
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    assert_eq!(weight_files(), [shards[0], shards[1], "model-best.safetensors", "model.safetensors.index.json"]);

    model.save_in_shards(&folder.0, total_size).unwrap();
    assert_eq!(weight_files(), ["model-best.safetensors", "model.safetensors"]);
}
