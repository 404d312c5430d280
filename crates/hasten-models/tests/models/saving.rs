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
