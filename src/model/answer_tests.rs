//! Where an answer ends, and what of it the rewards see.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{JsonFile, Model, StoredType};
use crate::error::BadInput;
use crate::tiny_model::{BOS, EOS, TinyModel};

const SPECIAL: [&str; 5] = ["<|im_end|>", "<think>", "</think>", "[THINK]", "[/THINK]"];

/// `ending` is what the template writes after each message.
fn folder(ending: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let chat_template = Some(format!("{{% for m in messages %}}<s>{{{{ m.content }}}}{ending}{{% endfor %}}"));
    TinyModel { chat_template, ..TinyModel::qwen2().byte_level() }.write(folder.path());
    crate::tiny_model::add_special_tokens(folder.path(), &SPECIAL);
    folder
}

fn ids(model: &Model, text: &str) -> Vec<u32> {
    model.tokenizer.encode(text, false).unwrap()
}

#[test]
fn the_templates_end_of_turn_is_a_stop_id() {
    for (ending, stops) in [
        ("<|im_end|>\n", true),
        (" \n<|im_end|></s>", true),
        ("</s>", false),
        ("\n\n", false),
        ("</think>", false),
        ("{{ raise_exception('no') if m.role == 'assistant' }}", false),
    ] {
        let model = Model::open(folder(ending).path()).unwrap();
        let wanted = if stops { ids(&model, "</s><|im_end|>") } else { vec![EOS] };
        assert_eq!((model.stop_ids, model.eos_ids), (wanted, vec![EOS]), "{ending}");
    }
}

#[test]
fn an_export_stops_where_training_stopped() {
    let exported_settings = |model: &Model| {
        let export = TempDir::new().unwrap();
        model.save_as(export.path(), StoredType::Bf16, model).unwrap();
        Value::from(JsonFile::read_optional(&export.path().join("generation_config.json")).unwrap().keys)
    };
    let folder = folder("<|im_end|>");
    let model = Model::open(folder.path()).unwrap();
    let stops = ids(&model, "</s><|im_end|>");
    assert_eq!(exported_settings(&model), json!({"eos_token_id": stops}));

    let own = json!({"eos_token_id": EOS, "top_k": 20});
    fs::write(folder.path().join("generation_config.json"), own.to_string()).unwrap();
    let mut model = Model::open(folder.path()).unwrap();
    assert_eq!(exported_settings(&model), json!({"eos_token_id": stops, "top_k": 20}));
    model.stop_ids = model.eos_ids.clone();
    assert_eq!(exported_settings(&model), own);
}

#[test]
fn tags_stay_in_the_text_though_they_are_special_tokens() {
    let model = Model::open(folder("").path()).unwrap();
    let tokens = ids(&model, "<s><think>a</think>[THINK]b[/THINK]<unk>5<|im_end|></s>");
    assert_eq!((tokens[0], tokens.len()), (BOS, 11));
    assert_eq!(model.tokenizer.decode(&tokens).unwrap(), "<think>a</think>[THINK]b[/THINK]5");
}

#[test]
fn a_link_to_a_lost_file_is_refused() {
    for name in ["chat_template.jinja", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"] {
        let folder = folder("");
        let link = folder.path().join(name);
        fs::remove_file(&link).ok();
        std::os::unix::fs::symlink("blobs/lost", &link).unwrap();
        let error = Model::open(folder.path()).err().unwrap();
        assert!(error.is::<BadInput>() && error.to_string().contains(&format!("{name} is a link to blobs/lost")));
    }
}

#[test]
fn the_end_of_a_wrapped_text_model_is_a_stop_id() {
    let folder = folder("");
    let tokenizer = Model::open(folder.path()).unwrap().tokenizer;
    fs::write(folder.path().join("config.json"), r#"{"text_config": {"eos_token_id": 9}}"#).unwrap();
    assert_eq!(super::stops::eos_ids(folder.path(), &tokenizer, 320).unwrap(), [EOS, 9]);
}

#[test]
fn another_tokenizer_leaves_the_generation_config_s_stop_ids() {
    let (base, tokenizer) = (folder(""), folder(""));
    std::fs::write(base.path().join("generation_config.json"), r#"{"eos_token_id": [9]}"#).unwrap();
    let mut model = Model::open(base.path()).unwrap();
    for _ in 0..2 {
        model.take_tokenizer(tokenizer.path()).unwrap();
        assert!(model.stop_ids.contains(&9), "{:?}", model.stop_ids);
    }
}
