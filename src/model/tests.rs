use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::json::JsonFile;
use super::{ChatOptions, Layout, Message, Model, StoredType, WeightSource, fixture, merge_lora};
use crate::error::BadInput;
use crate::tiny_model::{BOS, EOS, TinyModel};

struct Folder(TempDir);

impl Folder {
    fn new(tiny: &TinyModel) -> Self {
        let folder = TempDir::new().unwrap();
        tiny.write(folder.path());
        Self(folder)
    }

    /// Changes a key after the weights were written.
    fn set(self, file: &str, key: &str, value: Value) -> Self {
        let mut keys = JsonFile::read_optional(&self.path(file)).unwrap().keys;
        keys.insert(key.into(), value);
        self.write(file, Value::from(keys).to_string())
    }

    fn write(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), contents).unwrap();
        self
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn open(&self) -> Model {
        Model::open(self.0.path()).unwrap()
    }

    #[track_caller]
    fn is_refused(&self, cause: &str) {
        assert_refused(Model::open(self.0.path()), cause);
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let error = result.err().unwrap_or_else(|| panic!("not refused: {cause}"));
    assert!(error.is::<BadInput>() && error.to_string().contains(cause), "{error} lacks {cause}");
}

fn values(model: &Model) -> Vec<f32> {
    Layout::model(&model.config).tensors.iter().flat_map(|spec| model.tensor(spec).unwrap().to_f32()).collect()
}

fn chat(model: &Model, thinking: Option<bool>) -> Result<String> {
    model.tokenizer.render_chat(&[Message::new("user", " bad <dog> ")], ChatOptions::prompt(&[], thinking))
}

#[test]
fn stop_ids_are_the_union_of_three_files() {
    let folder = Folder::new(&TinyModel::llama().with("eos_token_id", 9))
        .set("generation_config.json", "eos_token_id", json!([9, 5, 70_000]))
        .set("tokenizer_config.json", "eos_token", json!({"content": "</s>"}));
    assert_eq!(folder.open().stop_ids, [EOS, 5, 9]);
}

#[test]
fn both_spellings_of_rope_agree_and_llama3_scaling_matches_transformers() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    let mut parameters = scaling.clone();
    parameters["rope_theta"] = json!(500_000);
    let older = TinyModel::llama().with("rope_theta", 500_000).with("rope_scaling", scaling);
    let newer = TinyModel::llama().with("rope_theta", ()).with("rope_parameters", parameters).with("torch_dtype", ());
    let config = Folder::new(&older).open().config;
    assert_eq!(config, Folder::new(&newer.with("dtype", "bfloat16")).open().config);
    for (pair, expected) in [(1, 0.663_601_3), (16, 4.295_567e-4), (31, 9.418_307e-8)] {
        assert!(
            (config.layers[0].attention().unwrap().rotary.rope.unwrap().frequencies(64)[pair] / expected - 1.0).abs()
                < 1e-6,
            "{pair}"
        );
    }
}

#[test]
fn a_config_that_we_cannot_compute_is_refused_by_name() {
    for (key, value, cause) in [
        ("model_type", json!("qwen3_moe"), "`model_type` is \"qwen3_moe\""),
        ("architectures", json!(["Qwen3ForSequenceClassification"]), "Qwen3ForSequenceClassification"),
        ("rope_scaling", json!({"type": "longrope"}), "`rope_scaling.type` is \"longrope\""),
        ("rope_parameters", json!({"rope_type": "llama3"}), "has no `rope_parameters.factor`"),
        ("rope_theta", json!(0), "`rope_theta` is 0"),
        ("use_sliding_window", json!(true), "sliding window"),
        ("layer_types", json!(["full_attention", "sliding_attention"]), "sliding_attention"),
        ("attention_bias", json!(true), "`attention_bias` is true"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("partial_rotary_factor", json!(0.5), "partial RoPE"),
        ("quantization_config", json!({"quant_method": "fp8"}), "stored quantized"),
        ("head_dim", json!(80), "only 64 and 128"),
        ("num_attention_heads", json!(0), "`num_attention_heads` is 0"),
        ("num_key_value_heads", json!(3), "`num_key_value_heads` is 3"),
        ("num_hidden_layers", json!(u64::MAX), "from 1 to 1024"),
        ("hidden_size", json!(-256), "`hidden_size` is -256"),
        ("vocab_size", json!(null), "config.json has no `vocab_size`"),
        ("rms_norm_eps", json!(0), "`rms_norm_eps` is 0"),
        ("eos_token_id", json!("</s>"), "expected a token id"),
    ] {
        Folder::new(&TinyModel::qwen3()).set("config.json", key, value).is_refused(cause);
    }
}

#[test]
fn arithmetic_that_a_family_adds_and_we_lack_is_refused_by_key() {
    for (family, key, value, cause) in [
        ("granitemoehybrid", "num_local_experts", json!(8), "a mixture of experts"),
        ("granitemoehybrid", "layer_types", json!(["attention", "mamba"]), "Mamba"),
        ("qwen3_5", "model_type", json!("qwen3_5_moe"), "a mixture of experts"),
        ("qwen3_5_text", "attn_output_gate", json!(false), "without its output gate"),
        ("qwen3_5_text", "layer_types", json!(["linear_attention", "linear_attention"]), "one must be full_attention"),
        ("qwen3_5_text", "layer_types", json!(["full_attention"]), "each of the 2 layers"),
        ("qwen3_5_text", "linear_num_key_heads", json!(3), "must divide linear_num_value_heads"),
        ("qwen3_5_text", "rope_parameters", json!({"partial_rotary_factor": 0.3}), "a power of two"),
        ("granite", "logits_scaling", json!(0), "`logits_scaling` is 0"),
        ("mistral", "sliding_window", json!(8), "`sliding_window` is 8"),
        ("smollm3", "no_rope_layers", json!([1]), "an entry for each of the 2 layers"),
        ("mistral3", "text_config", json!({"model_type": "gemma3"}), "`text_config.model_type` is \"gemma3\""),
    ] {
        Folder(fixture::write_model(family)).set("config.json", key, value).is_refused(cause);
    }
}

#[test]
fn a_wrapper_is_saved_with_its_tower_and_its_processor() {
    let folder = Folder(fixture::write_model("mistral3")).write("processor_config.json", "{}");
    let (model, export) = (folder.open(), Folder(TempDir::new().unwrap()));
    model.save_as(export.0.path(), StoredType::F32, &model).unwrap();
    let exported = export.open();
    assert!(model.store.shards().unwrap().unused().count() > 10);
    let unused = |model: &Model| -> Vec<_> {
        model
            .store
            .shards()
            .unwrap()
            .unused()
            .map(|(name, info, bytes)| (name.clone(), info.shape.clone(), bytes.to_vec()))
            .collect()
    };
    assert_eq!((unused(&exported), exported.fingerprint()), (unused(&model), model.fingerprint()));
    assert!(export.path("processor_config.json").exists());
}

#[test]
fn qwen35_keeps_its_names_what_is_not_trained_and_its_f32_vectors() {
    let (published, export) = (Folder(fixture::write_model("qwen3_5")), Folder(TempDir::new().unwrap()));
    let bytes = fs::read(published.path("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.push(("mtp.fc.weight".into(), tensors[0].1.clone()));
    let published = published.write("model.safetensors", safetensors::serialize(tensors.clone(), None).unwrap());
    let model = published.open();
    model.save_as(export.0.path(), StoredType::Bf16, &model).unwrap();
    let saved = fs::read(export.path("model.safetensors")).unwrap();
    let saved = SafeTensors::deserialize(&saved).unwrap();
    for (name, tensor) in &tensors {
        let stays = ["mtp.", "visual.", "A_log", "linear_attn.norm"].iter().any(|part| name.contains(part));
        assert_eq!(saved.tensor(name).unwrap() == *tensor, stays, "{name}");
    }

    // As `AutoModelForCausalLM` saves it again.
    tensors.retain(|(name, _)| name.starts_with("model.language_model."));
    let text_config = JsonFile::read(&published.path("config.json")).unwrap().keys["text_config"].to_string();
    let alone = export.write("model.safetensors", safetensors::serialize(tensors, None).unwrap());
    assert_eq!(alone.write("config.json", text_config).open().fingerprint(), model.fingerprint());
}

#[test]
fn an_image_in_a_message_is_refused_by_name() {
    let content = json!([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "a"}}]);
    let error = serde_json::from_value::<Message>(json!({"role": "user", "content": content})).unwrap_err();
    assert!(error.to_string().contains("\"image_url\": images, video and audio are not supported"), "{error}");
}

#[test]
fn weights_that_differ_from_the_config_are_refused_by_name() {
    for (key, value, cause) in [
        ("num_hidden_layers", json!(3), "no `model.layers.2.self_attn.q_proj.weight`"),
        ("num_hidden_layers", json!(1), "holds \"model.layers.1.input_layernorm.weight\""),
        ("vocab_size", json!(130), "has shape [128, 128], but config.json calls for [130, 128]"),
        ("tie_word_embeddings", json!(false), "no `lm_head.weight`"),
        ("model_type", json!("llama"), "k_proj.bias"),
    ] {
        Folder::new(&TinyModel::qwen2()).set("config.json", key, value).is_refused(cause);
    }
    let untied = Folder::new(&TinyModel::qwen2().with("tie_word_embeddings", false));
    untied.set("config.json", "tie_word_embeddings", json!(true)).is_refused("differs from the embedding");
}

#[test]
fn a_cut_off_or_missing_file_is_refused_by_name() {
    let sharded = TinyModel { shards: 2, ..TinyModel::qwen2() };
    for file in ["model-00002-of-00002.safetensors", "model.safetensors.index.json", "config.json", "tokenizer.json"] {
        let mut folder = Folder::new(&sharded);
        let whole = fs::read(folder.path(file)).unwrap();
        for length in [0, 5, 100, whole.len() - 1] {
            folder = folder.write(file, &whole[..length]);
            folder.is_refused(file);
        }
        fs::remove_file(folder.path(file)).unwrap();
        folder.is_refused(file);
    }
    Folder::new(&sharded).write("model.safetensors", "version 1\noid sha256:00\nsize 9\n").is_refused("git lfs pull");
}

#[test]
fn tied_untied_and_sharded_models_load_and_export() {
    for tiny in TinyModel::families() {
        let tied = Folder::new(&tiny).open().fingerprint();
        for (tiny, same_weights) in [
            (TinyModel { stores_tied_head: true, ..tiny.clone() }, true),
            (TinyModel { shards: 3, stores_tied_head: true, ..tiny.clone() }, true),
            (TinyModel { seed: 1, ..tiny.clone() }, false),
            (tiny.with("tie_word_embeddings", false), false),
        ] {
            let (folder, export) = (Folder::new(&tiny), Folder(TempDir::new().unwrap()));
            let model = folder.open();
            assert_eq!(model.fingerprint() == tied, same_weights);
            model.save_as(export.0.path(), StoredType::Bf16, &model).unwrap();
            let exported = export.open();
            assert_eq!((&exported.config, exported.fingerprint()), (&model.config, model.fingerprint()));
        }
    }
}

#[test]
fn an_export_takes_the_type_asked_for_and_keeps_template_and_stop_ids() {
    let folder = Folder::new(&TinyModel::qwen2()).write("chat_template.jinja", "own file");
    let folder = folder.set("generation_config.json", "eos_token_id", json!(7));
    let (model, export) = (folder.open(), Folder(TempDir::new().unwrap()));
    for (dtype, name, rounding) in [(StoredType::F32, "float32", 0.0), (StoredType::F16, "float16", 3e-8)] {
        model.save_as(export.0.path(), dtype, &model).unwrap();
        let (exported, config) = (export.open(), JsonFile::read(&export.path("config.json")).unwrap().keys);
        assert_eq!([&config["dtype"], &config["torch_dtype"]], [name; 2]);
        assert_eq!(exported.tensor(&Layout::model(&model.config).tensors[0]).unwrap().dtype, dtype);
        assert!(values(&exported).iter().zip(values(&model)).all(|(new, old)| (new - old).abs() <= rounding));
        assert_eq!((chat(&exported, None).unwrap(), exported.stop_ids), ("own file".into(), vec![EOS, 7]));
    }
}

#[test]
fn bos_comes_once_with_a_template_and_without() {
    let truncation = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let model = Folder::new(&TinyModel::llama()).set("tokenizer.json", "truncation", truncation).open();
    assert_eq!(model.tokenizer.encode(&chat(&model, None).unwrap(), false).unwrap(), [BOS, 12, 0, 11]);
    let base = Folder::new(&TinyModel { chat_template: None, ..TinyModel::llama() }).open().tokenizer;
    assert!(!base.has_chat_template());
    assert_eq!(base.encode("bad bab", true).unwrap(), [BOS, 12, 11]);
}

#[test]
fn padding_rows_decode_to_nothing_and_ids_without_a_row_are_refused() {
    let tokenizer = Folder::new(&TinyModel::llama()).open().tokenizer;
    assert_eq!(tokenizer.decode(&[11, 127, 12, EOS]).unwrap(), "bab bad");
    let too_few_rows = Folder::new(&TinyModel::llama().with("vocab_size", 64)).open().tokenizer;
    assert_refused(too_few_rows.encode("zuz", false), "gives id 118, but `vocab_size` in config.json is 64");
}

#[test]
fn tools_and_calls_reach_the_template() {
    let template = "{{ tools[0] | string }} {{ messages | tojson }} {{ add_generation_prompt }}";
    let model = Folder::new(&TinyModel::qwen2()).set("tokenizer_config.json", "chat_template", json!(template)).open();
    let messages: Vec<Message> = serde_json::from_value(json!([
        {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"b": 1, "a": 2.5}}], "name": null},
        {"role": "tool", "content": [{"type": "text", "text": "3.5"}], "tool_calls": null, "tool_call_id": "7"},
    ]))
    .unwrap();
    let options = ChatOptions { tools: &[json!({"name": "it's", "strict": true})], ..ChatOptions::default() };
    let expected = concat!(
        r#"{'name': "it's", 'strict': True} [{"role": "assistant", "content": null, "tool_calls": "#,
        r#"[{"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2.5}}}]}, "#,
        r#"{"role": "tool", "content": "3.5", "tool_call_id": "7"}] False"#,
    );
    assert_eq!(model.tokenizer.render_chat(&messages, options).unwrap(), expected);
}

#[test]
fn templates_render_as_in_transformers_or_fail_by_name() {
    let render = |template: &str, thinking| {
        let named = json!([{"name": "tool_use", "template": "other"}, {"name": "default", "template": template}]);
        chat(&Folder::new(&TinyModel::qwen2()).set("tokenizer_config.json", "chat_template", named).open(), thinking)
    };
    for (template, expected) in [
        ("{{ bos_token + messages[-1]['content'].strip().split(' ')[1].upper() + eos_token }}", "<s><DOG></s>"),
        ("  {% if tools is none and tools is not iterable %}\r\na\r\n  {% endif %}\r\nb\r\n", "a\nb"),
        (r#"{{ messages | tojson }}"#, r#"[{"role": "user", "content": " bad <dog> "}]"#),
        (r#"{{ "é'\\u003c" | tojson }}"#, r#""é'\\u003c""#),
        (r#"{{ "é😀" | tojson(ensure_ascii=true) }}"#, r#""\u00e9\ud83d\ude00""#),
        ("{{ [0.00001, 1e16, 2.0, 3, none, true] | tojson }}", "[1e-05, 1e+16, 2.0, 3, null, true]"),
        ("{{ {'b': [1], 'a': {} } | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"a\": {}\n}"),
        ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"a":2,"b":1}"#),
        ("a {%- generation %}b{% endgeneration -%} c", "abc"),
        ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
    ] {
        assert_eq!(render(template, None).unwrap(), expected);
    }
    let switch = "{% if enable_thinking is not defined %}unset{% elif enable_thinking is false %}off{% endif %}";
    assert_eq!([None, Some(false), Some(true)].map(|thinking| render(switch, thinking).unwrap()), ["unset", "off", ""]);
    assert_refused(render("{{ raise_exception('no system role') }}", None), "no system role");
    assert_refused(render("{% if %}", None), "tokenizer_config.json: the chat template fails");
}

#[test]
fn files_saved_on_windows_read_the_same() {
    let mut folder = Folder::new(&TinyModel::qwen2());
    let clean = folder.open();
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        let text = fs::read_to_string(folder.path(file)).unwrap();
        folder = folder.write(file, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    let model = folder.open();
    assert_eq!((&model.config, chat(&model, None).unwrap()), (&clean.config, chat(&clean, None).unwrap()));
}

#[test]
fn lora_adds_the_scaled_product() {
    let mut base = [1.0; 6];
    merge_lora(&mut base, &[1.0, 2.0, 3.0, 10.0, 20.0, 30.0], &[1.0, 0.0, 2.0, -1.0], 2, 0.5);
    assert_eq!(base, [1.5, 2.0, 2.5, -3.0, -7.0, -11.0]);
}
