//! Reads the exports back with candle.

use std::fs::{self, File};

use candle_core::Device;
use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::{Content, Value};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::quant;
use crate::tiny_model::{BOS, EOS, TinyModel};

pub struct Export {
    pub model: Model,
    pub content: Content,
    pub notes: Vec<String>,
    folder: TempDir,
}

impl Export {
    fn of(tiny: &TinyModel, format: Format) -> Self {
        Self::with_tokenizer(tiny, format, |_| {})
    }

    fn with_tokenizer(tiny: &TinyModel, format: Format, edit: impl Fn(&mut serde_json::Value)) -> Self {
        let folder = TempDir::new().unwrap();
        tiny.write(folder.path());
        let tokenizer_file = folder.path().join("tokenizer.json");
        let mut tokenizer = serde_json::from_slice(&fs::read(&tokenizer_file).unwrap()).unwrap();
        edit(&mut tokenizer);
        fs::write(tokenizer_file, tokenizer.to_string()).unwrap();
        Self::of_folder(folder, format).unwrap()
    }

    pub fn of_folder(folder: TempDir, format: Format) -> Result<Self> {
        let (model, to) = (Model::open(folder.path()).unwrap(), folder.path().join("model.gguf"));
        let notes = write(&to, &model, &model, format.into(), StoredType::Bf16)?;
        Ok(Self { content: Content::read(&mut File::open(to).unwrap()).unwrap(), model, notes, folder })
    }

    pub fn tensor(&self, name: &str) -> (GgmlDType, Vec<f32>) {
        let mut file = File::open(self.folder.path().join("model.gguf")).unwrap();
        let tensor = self.content.tensor(&mut file, name, &Device::Cpu).unwrap();
        (tensor.dtype(), tensor.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap())
    }

    pub fn engine_values(&self, spec: &TensorSpec, format: Format) -> Vec<f32> {
        let values = self.model.tensor(spec).unwrap().to_f32();
        let format = if spec.role == Role::Vocabulary { format.for_vocabulary() } else { format };
        if format == Format::Native || spec.role == Role::Vector {
            return values;
        }
        quant::dequantize(format, &quant::quantize(format, &values, columns(spec)), columns(spec))
    }

    pub fn key(&self, name: &str) -> &Value {
        &self.content.metadata[name]
    }

    pub fn text(&self, name: &str) -> &str {
        self.key(name).to_string().unwrap()
    }

    fn item(&self, name: &str, index: usize) -> &Value {
        &self.key(name).to_vec().unwrap()[index]
    }
}

#[test]
fn where_rows_divide_by_256_the_file_holds_the_engines_values() {
    for format in Format::QUANTIZED.into_iter().chain([Format::Native]) {
        let export = Export::of(&TinyModel::qwen3().byte_level(), format);
        let specs = Layout::model(&export.model.config).tensors;
        assert_eq!(export.content.tensor_infos.len(), specs.len());
        for spec in &specs {
            let name = spec.kind.gguf_names(spec.layer).remove(0);
            assert_eq!(export.content.tensor_infos[&name].shape.dims(), spec.shape);
            assert_eq!(export.tensor(&name).1, export.engine_values(spec, format), "{format}: {name}");
        }
        assert_eq!(export.notes.len(), usize::from(format == Format::Q8K));
        assert!(export.notes.iter().all(|note| note.contains("Q8_0")));
    }
}

#[test]
fn a_mix_holds_the_engines_values_in_each_tensors_own_type() {
    let folder = TempDir::new().unwrap();
    TinyModel::qwen3().byte_level().write(folder.path());
    let (model, to) = (Model::open(folder.path()).unwrap(), folder.path().join("model.gguf"));
    let mix = Quantization::Mix(Format::Q4K);
    let notes = write(&to, &model, &model, mix, StoredType::Bf16).unwrap();
    let export = Export { content: Content::read(&mut File::open(to).unwrap()).unwrap(), model, notes, folder };
    let engine = crate::model::Rounded { source: &export.model, formats: Formats::new(mix, &export.model.config) };
    for spec in &Layout::model(&export.model.config).tensors {
        assert_eq!(export.tensor(&spec.kind.gguf_names(spec.layer)[0]).1, engine.tensor(spec).unwrap().to_f32());
    }
    let types = ["blk.0.attn_v", "blk.1.attn_v", "blk.1.attn_k"].map(|name| export.tensor(&format!("{name}.weight")).0);
    assert_eq!(types, [GgmlDType::Q4K, GgmlDType::Q6K, GgmlDType::Q4K]);
    assert_eq!(export.key("general.file_type").to_u32().unwrap(), 15);
}

#[test]
fn other_rows_take_a_type_that_stays_near_the_engines_values() {
    // The weights reach 0.1. f16 rounds a scale or a min by 2^-11 of itself, and Q8_0's step is 1/127 of the reach.
    let (f16_rounding, half_step) = (0.35 / 2048.0, 0.06 / 127.0);
    for (format, inner, ggml_type, tolerance) in [
        (Format::Q8K, 288, GgmlDType::Q8_0, 0.0),
        (Format::Q6K, 288, GgmlDType::Q8_0, half_step),
        (Format::Q5K, 288, GgmlDType::Q5_1, f16_rounding),
        (Format::Q4K, 288, GgmlDType::Q4_1, f16_rounding),
        (Format::Q3K, 288, GgmlDType::Q8_0, half_step),
        (Format::Q2K, 288, GgmlDType::Q8_0, half_step),
        (Format::Q4K, 200, GgmlDType::F16, f16_rounding),
    ] {
        let export = Export::of(&TinyModel::qwen3().byte_level().with("intermediate_size", inner), format);
        let layout = Layout::model(&export.model.config);
        let wanted = export.engine_values(
            layout.tensors.iter().find(|spec| spec.name == "model.layers.1.mlp.down_proj.weight").unwrap(),
            format,
        );
        let (found_type, found) = export.tensor("blk.1.ffn_down.weight");
        assert_eq!((found_type, found.len()), (ggml_type, wanted.len()));
        assert!(found.iter().zip(wanted).all(|(found, wanted)| (found - wanted).abs() <= tolerance), "{format}");
        let says_so = export.notes.iter().any(|note| note.contains(&format!("rows of {inner} weights")));
        assert_eq!(says_so, format != Format::Q8K);
    }
}

#[test]
fn llama_gets_paired_rows_its_own_head_and_rope_divisors() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    });
    let tiny = TinyModel::llama().byte_level().with("tie_word_embeddings", false).with("rope_scaling", scaling);
    let export = Export::of(&tiny, Format::Native);
    let layout = Layout::model(&export.model.config);
    let stored = |name: &str| {
        export.engine_values(layout.tensors.iter().find(|spec| spec.name == name).unwrap(), Format::Native)
    };
    let (ours, (_, theirs)) = (stored("model.layers.0.self_attn.q_proj.weight"), export.tensor("blk.0.attn_q.weight"));
    for (their_row, our_row) in [(0, 0), (1, 32), (2, 1), (63, 63), (65, 96)] {
        assert_eq!(theirs[their_row * 192..][..192], ours[our_row * 192..][..192]);
    }
    assert_eq!(export.tensor("output.weight").1, stored("lm_head.weight"));
    let (_, divisors) = export.tensor("rope_freqs.weight");
    assert_eq!((divisors.len(), divisors[0], divisors[31]), (32, 1.0, 8.0));
}

#[test]
fn the_tokenizer_its_stop_ids_and_the_template_travel_along() {
    let tiny = TinyModel::qwen2().byte_level().with("eos_token_id", json!([0, EOS]));
    let export = Export::of(&tiny, Format::Native);
    assert_eq!(export.text("general.architecture"), "qwen2");
    assert_eq!(export.tensor("blk.0.attn_k.bias").0, GgmlDType::F32);
    assert_eq!(Some(export.text("tokenizer.chat_template")), tiny.chat_template.as_deref());
    assert_eq!(export.text("tokenizer.ggml.pre"), "gpt-2");
    assert_eq!(export.item("tokenizer.ggml.merges", 1).to_string().unwrap(), "ba b");
    for (id, text, kind) in [(2, "</s>", 3), (260, "bab", 1), (319, "[PAD319]", 5)] {
        assert_eq!(export.item("tokenizer.ggml.tokens", id).to_string().unwrap(), text);
        assert_eq!(export.item("tokenizer.ggml.token_type", id).to_i32().unwrap(), kind);
    }
    let id = |name: &str| export.key(&format!("tokenizer.ggml.{name}_token_id")).to_u32().unwrap();
    assert_eq!([id("bos"), id("eos"), id("eot")], [BOS, EOS, 0]);
    assert!(export.key("tokenizer.ggml.add_bos_token").to_bool().unwrap());
}

#[test]
fn the_templates_end_of_turn_comes_before_other_stop_ids() {
    let chat_template = Some("{% for m in messages %}{{ m.content }}<s>{% endfor %}".into());
    let tiny = TinyModel { chat_template, ..TinyModel::qwen2().byte_level().with("eos_token_id", json!([0, EOS])) };
    let export = Export::of(&tiny, Format::Native);
    let id = |name: &str| export.key(&format!("tokenizer.ggml.{name}_token_id")).to_u32().unwrap();
    assert_eq!([id("eos"), id("eot"), id("eom")], [EOS, BOS, 0]);
}

#[test]
fn a_tokenizer_that_llama_cpp_lacks_is_reported() {
    let split_digits = |individually: bool| {
        Export::with_tokenizer(&TinyModel::qwen2().byte_level(), Format::Native, |tokenizer| {
            let steps = json!([{"type": "Digits", "individual_digits": individually}, tokenizer["pre_tokenizer"]]);
            tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
        })
    };
    let known = split_digits(true);
    assert_eq!((known.text("tokenizer.ggml.pre"), known.notes.len()), ("smollm", 0));
    assert!(split_digits(false).notes[0].contains("`pre_tokenizer`"));
    let word_level = Export::of(&TinyModel::qwen2(), Format::Native);
    assert_eq!(word_level.text("tokenizer.ggml.model"), "none");
    assert!(word_level.notes[0].contains("token ids only"));
}

#[test]
fn llama_3s_pattern_takes_another_name_where_whole_words_are_merged_too() {
    let pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    for (ignore_merges, name) in [(true, "llama-bpe"), (false, "dbrx")] {
        let export = Export::with_tokenizer(&TinyModel::qwen2().byte_level(), Format::Native, |tokenizer| {
            tokenizer["pre_tokenizer"]["use_regex"] = false.into();
            let split =
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            tokenizer["pre_tokenizer"] =
                json!({"type": "Sequence", "pretokenizers": [split, tokenizer["pre_tokenizer"]]});
            tokenizer["model"]["ignore_merges"] = ignore_merges.into();
        });
        assert_eq!((export.text("tokenizer.ggml.pre"), export.notes.len()), (name, 0));
    }
}
