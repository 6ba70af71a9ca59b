//! Reads files that we wrote, and that candle wrote.

use std::fs;
use std::path::PathBuf;

use candle_core::Device;
use candle_core::quantized::gguf_file::{self, Content, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::error::BadInput;
use crate::gguf::fused::FUSIONS;
use crate::gguf::{tensors, write};
use crate::model::{Layout, Mixer, RopeScaling, StoredType, WeightSource, fixture};
use crate::quant::{self, Quantization};
use crate::tiny_model::TinyModel;

struct Exported {
    model: Model,
    folder: TempDir,
}

impl Exported {
    fn of(tiny: &TinyModel) -> Self {
        let folder = TempDir::new().unwrap();
        tiny.write(folder.path());
        Self::of_folder(folder)
    }

    fn of_folder(folder: TempDir) -> Self {
        let exported = Self { model: Model::open(folder.path()).unwrap(), folder };
        write(&exported.path("model.gguf"), &exported.model, &exported.model, Quantization::NATIVE, StoredType::F32)
            .unwrap();
        exported
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn contents(&self) -> Contents {
        let mut file = File::open(self.path("model.gguf")).unwrap();
        let content = Content::read(&mut file).unwrap();
        let mut read = |name: &String| (name.clone(), content.tensor(&mut file, name, &Device::Cpu).unwrap());
        let mut tensors: Vec<_> = content.tensor_infos.keys().map(&mut read).collect();
        tensors.sort_by(|left, right| left.0.cmp(&right.0));
        Contents { keys: content.metadata.into_iter().collect(), tensors }
    }
}

struct Contents {
    keys: std::collections::BTreeMap<String, Value>,
    tensors: Vec<(String, QTensor)>,
}

impl Contents {
    fn write(&self, to: &Path) {
        let keys: Vec<_> = self.keys.iter().map(|(key, value)| (key.as_str(), value)).collect();
        let tensors: Vec<_> = self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        gguf_file::write(&mut File::create(to).unwrap(), &keys, &tensors).unwrap();
    }
}

fn planned(parts: &[PathBuf], tokenizer: Option<&Path>) -> Model {
    let files = parts.iter().map(|path| (path.display().to_string(), File::open(path).unwrap()));
    open_without_weights(files.collect(), tokenizer).unwrap()
}

#[track_caller]
fn refusal(path: &Path) -> String {
    let error = open(path, None).err().expect("the file was read");
    assert!(error.chain().any(|cause| cause.is::<BadInput>()), "{error:#}");
    format!("{error:#}")
}

#[test]
fn each_family_comes_back_with_its_arithmetic_and_its_weights() {
    // A GGUF names YaRN only with the published ramp.
    let own_ramp = regex::Regex::new(r#""beta_(fast|slow)": [\d.]+,"#).unwrap();
    for name in ["qwen3", "qwen3-yarn", "qwen2", "llama", "mistral", "ministral3", "mistral3-untied", "granite"] {
        let folder = fixture::write_model(name);
        let config = fs::read_to_string(folder.path().join("config.json")).unwrap();
        let config = own_ramp.replace_all(&config, "");
        fs::write(folder.path().join("config.json"), &*config).unwrap();
        let exported = Exported::of_folder(folder);
        let read = open(&exported.path("model.gguf"), Some(exported.folder.path())).unwrap();
        let (ours, theirs) = (&exported.model.config, &read.config);
        assert_eq!((ours.norm_eps, ours.multipliers), (theirs.norm_eps, theirs.multipliers), "{name}");
        for (ours, theirs) in ours.layers.iter().zip(&theirs.layers) {
            let [ours, theirs] = [ours, theirs].map(|layer| match layer.mixer {
                Mixer::Attention(attention) => attention.rotary.cos_sin(attention.heads.dim, 0..100),
                Mixer::DeltaNet(_) => Vec::new(),
            });
            assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-4), "{name}");
        }
        assert_eq!(Layout::model(ours), Layout::model(theirs), "{name}");
        assert_eq!(&planned(&[exported.path("model.gguf")], Some(exported.folder.path())).config, theirs, "{name}");
        for spec in &Layout::model(ours).tensors {
            assert!(read.tensor(spec).unwrap().bytes == exported.model.tensor(spec).unwrap().bytes, "{}", spec.name);
        }
    }
}

#[test]
fn qwen35_comes_back_with_its_value_heads_in_order() {
    let exported = Exported::of(&TinyModel::qwen35().byte_level());
    let (ours, other) = (&exported.model, exported.path("other.gguf"));
    let specs = Layout::model(&ours.config).tensors;
    let out_proj = specs.iter().find(|spec| spec.name.ends_with("out_proj.weight")).unwrap();
    // A K-quant's block spans several heads, and a short one does not.
    for (ggml_type, keeps_blocks, tolerance) in
        [(GgmlDType::F32, false, 1e-6), (GgmlDType::Q8_0, true, 1e-3), (GgmlDType::Q6K, false, 4e-3)]
    {
        let mut contents = exported.contents();
        let (_, tensor) = contents.tensors.iter_mut().find(|(name, _)| name == "blk.0.ssm_out.weight").unwrap();
        *tensor = QTensor::quantize(&tensor.dequantize(&Device::Cpu).unwrap(), ggml_type).unwrap();
        let unused = QTensor::quantize(&tensor.dequantize(&Device::Cpu).unwrap(), ggml_type).unwrap();
        contents.tensors.push(("blk.2.nextn.eh_proj.weight".into(), unused));
        for (key, value) in [("qwen35.block_count", 3), ("qwen35.nextn_predict_layers", 1)] {
            contents.keys.insert(key.into(), Value::U32(value));
        }
        contents.write(&other);
        let read = open(&other, None).unwrap();
        assert_eq!(read.config, ours.config);
        assert_eq!(planned(std::slice::from_ref(&other), None).stored_formats(), read.stored_formats());
        for spec in &specs {
            let [ours, theirs] = [ours, &read].map(|model| model.tensor(spec).unwrap().to_f32());
            assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < tolerance), "{}", spec.name);
        }
        let kept = read.blocks(out_proj).unwrap().map(|blocks| quant::dequantize(blocks.format, &blocks.bytes, 256));
        assert_eq!(kept, keeps_blocks.then(|| read.tensor(out_proj).unwrap().to_f32()));
    }

    let mut contents = exported.contents();
    let (_, decay) = contents.tensors.iter_mut().find(|(name, _)| name == "blk.0.ssm_a").unwrap();
    *decay = QTensor::quantize(&decay.dequantize(&Device::Cpu).unwrap().neg().unwrap(), GgmlDType::F32).unwrap();
    contents.write(&other);
    assert!(refusal(&other).contains("`blk.0.ssm_a` has a value that is not negative"));
}

#[test]
fn fused_tensors_and_a_list_of_recurrent_layers_give_the_same_model() {
    let exported = Exported::of(&TinyModel::qwen35().byte_level());
    let mut contents = exported.contents();
    for fusion in &FUSIONS {
        let parts = fusion.parts.map(|part| {
            let at = contents.tensors.iter().position(|(name, _)| *name == format!("blk.0.{part}")).unwrap();
            contents.tensors.remove(at).1.dequantize(&Device::Cpu).unwrap()
        });
        let stacked = candle_core::Tensor::cat(&parts, 0).unwrap();
        contents
            .tensors
            .push((format!("blk.0.{}", fusion.fused), QTensor::quantize(&stacked, GgmlDType::F32).unwrap()));
    }
    contents.keys.insert("qwen35.full_attention_interval".into(), Value::U32(4));
    contents
        .keys
        .insert("qwen35.attention.recurrent_layers".into(), Value::Array([true, false].map(Value::Bool).into()));
    contents.write(&exported.path("fused.gguf"));

    let [separate, fused] = ["model.gguf", "fused.gguf"].map(|name| open(&exported.path(name), None).unwrap());
    assert_eq!(fused.config, separate.config);
    assert_eq!(fused.gguf().unwrap().fused(), ["blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"]);
    for spec in &Layout::model(&fused.config).tensors {
        assert!(fused.tensor(spec).unwrap().bytes == separate.tensor(spec).unwrap().bytes, "{}", spec.name);
    }

    contents.keys.insert("qwen35.ssm.time_step_rank".into(), Value::U32(16));
    contents.write(&exported.path("short.gguf"));
    assert!(refusal(&exported.path("short.gguf")).contains("is too small"));
}

#[test]
fn yarns_ramp_is_read_where_llama_cpp_reads_it() {
    let exported = Exported::of(&TinyModel::llama().byte_level());
    let beta_fast = |architecture: &str| {
        let mut contents = exported.contents();
        let rename = |(key, value): (String, Value)| (key.replace("llama.", &format!("{architecture}.")), value);
        contents.keys = contents.keys.into_iter().map(rename).collect();
        contents.keys.insert("general.architecture".into(), Value::String(architecture.into()));
        contents.tensors.retain(|(name, _)| name != config::ROPE_DIVISORS);
        for (key, value) in
            [("type", Value::String("yarn".into())), ("factor", Value::F32(4.0)), ("yarn_beta_fast", Value::F32(2.0))]
        {
            contents.keys.insert(format!("{architecture}.rope.scaling.{key}"), value);
        }
        contents.write(&exported.path("yarn.gguf"));
        let model = open(&exported.path("yarn.gguf"), None).unwrap();
        let scaling = model.config.layers[0].attention().unwrap().rotary.rope.unwrap().scaling;
        let RopeScaling::Yarn(yarn) = scaling else { panic!("{scaling:?}") };
        yarn.beta_fast
    };
    assert_eq!([beta_fast("mistral3"), beta_fast("llama")], [2.0, 32.0]);
}

#[test]
fn the_tokenizer_its_stop_ids_and_the_template_come_back() {
    let exported = Exported::of(&TinyModel::llama().byte_level().with("eos_token_id", json!([0, 2])));
    let (ours, theirs) = (&exported.model, open(&exported.path("model.gguf"), None).unwrap());
    assert_eq!((&ours.stop_ids, ours.tokenizer.chat_template()), (&theirs.stop_ids, theirs.tokenizer.chat_template()));
    let text = "bab  dad 1234 naïve\n<s>日本</s>";
    let ids = theirs.tokenizer.encode(text, true).unwrap();
    assert_eq!(ids, ours.tokenizer.encode(text, true).unwrap());
    assert_eq!(theirs.tokenizer.decode(&ids).unwrap(), "bab  dad 1234 naïve\n日本");
}

#[test]
fn sentencepiece_joins_the_pair_that_scores_highest_and_falls_back_to_bytes() {
    let exported = Exported::of(&TinyModel::llama().byte_level());
    let tokens = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("<0x21>", 6)].into_iter();
    let tokens: Vec<_> = tokens.chain(["bc", "▁a", "ab", "▁", "a", "b", "c"].map(|text| (text, 1))).collect();
    let list = |value: &dyn Fn(usize) -> Value| Value::Array((0..tokens.len()).map(value).collect());
    let mut contents = exported.contents();
    for (key, value) in [
        ("model", Value::String("llama".into())),
        ("tokens", list(&|id| Value::String(tokens[id].0.into()))),
        ("token_type", list(&|id| Value::I32(tokens[id].1))),
        ("scores", list(&|id| Value::F32(-(id as f32)))),
    ] {
        contents.keys.insert(format!("tokenizer.ggml.{key}"), value);
    }
    contents.write(&exported.path("other.gguf"));
    let tokenizer = open(&exported.path("other.gguf"), None).unwrap().tokenizer;
    let ids = tokenizer.encode("abc cab!", true).unwrap();
    assert_eq!((&ids[..], &*tokenizer.decode(&ids).unwrap()), (&[1, 5, 4, 7, 10, 6, 3][..], "abc cab!"));

    let error = open(&exported.path("other.gguf"), Some(exported.folder.path())).err().unwrap();
    assert!(error.to_string().contains("token 4 is \"bc\""), "{error}");
}

#[test]
fn mixed_types_in_split_files_keep_their_blocks() {
    use GgmlDType::*;
    let exported = Exported::of(
        &TinyModel::llama()
            .byte_level()
            .with("hidden_size", 256)
            .with("intermediate_size", 256)
            .with("num_attention_heads", 4)
            .with("num_key_value_heads", 2),
    );
    let mut contents = exported.contents();
    let mut types = [Q2K, Q3K, Q4K, Q5K, Q6K, Q8_0, Q5_0, Q5_1, Q4_0, Q4_1, F16].into_iter().cycle();
    for (_, tensor) in contents.tensors.iter_mut().filter(|(_, tensor)| tensor.rank() == 2) {
        *tensor = QTensor::quantize(&tensor.dequantize(&Device::Cpu).unwrap(), types.next().unwrap()).unwrap();
    }
    contents.write(&exported.path("whole.gguf"));
    let whole = open(&exported.path("whole.gguf"), None).unwrap();
    let formats = whole.stored_formats().unwrap();
    for spec in Layout::model(&whole.config).tensors.iter().filter(|spec| spec.shape.len() == 2) {
        let name = spec.kind.gguf_names(spec.layer).remove(0);
        let stored = &contents.tensors.iter().find(|(known, _)| *known == name).unwrap().1;
        let expected: Vec<f32> = stored.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap();
        let values = whole.tensor(spec).unwrap().to_f32();
        let in_files_order = tensors::order_rows(&whole.config, spec, bytemuck::cast_slice(&values).into());
        assert!(bytemuck::pod_collect_to_vec::<u8, f32>(&in_files_order) == expected, "{name}");
        match whole.blocks(spec).unwrap() {
            Some(blocks) => assert!(quant::dequantize(formats.of(spec), &blocks.bytes, spec.shape[1]) == values),
            None => assert_eq!(stored.dtype(), F16),
        }
    }

    let mut second = Contents { keys: Default::default(), tensors: contents.tensors.split_off(7) };
    let names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"].map(|name| exported.path(name));
    for (number, part) in [&mut contents, &mut second].into_iter().enumerate() {
        part.keys.extend([("split.no".into(), Value::U16(number as u16)), ("split.count".into(), Value::U16(2))]);
        part.write(&names[number]);
    }
    assert!(names.iter().all(|name| open(name, None).unwrap().fingerprint() == whole.fingerprint()));
    assert_eq!(planned(&names, None).stored_formats(), Some(formats));
    fs::rename(&names[1], exported.path("renamed.gguf")).unwrap();
    assert!(refusal(&names[0]).contains("m-00002-of-00002.gguf"));
    assert!(refusal(&exported.path("renamed.gguf")).contains("is part 2 of 2"));
}

#[test]
fn what_is_not_supported_is_refused_by_its_key_or_tensor() {
    let exported = Exported::of(&TinyModel::llama().byte_level());
    let other = exported.path("other.gguf");
    for (key, value, cause) in [
        ("general.architecture", Value::String("gemma3".into()), "the supported architectures are"),
        ("general.architecture", Value::String("qwen35moe".into()), "mixture of experts"),
        ("general.type", Value::String("adapter".into()), "only a whole model"),
        ("llama.expert_count", Value::U32(8), "mixture of experts"),
        ("llama.rope.dimension_count", Value::U32(32), "partial RoPE"),
        ("llama.rope.scaling.factor", Value::F32(2.0), "only as in YaRN or Llama 3"),
        ("llama.block_count", Value::U32(1), "holds \"blk.1.attn_k.weight\""),
        ("llama.block_count", Value::U32(3), "has no `blk.2."),
        ("llama.feed_forward_length", Value::U32(64), "`blk.0.ffn_gate.weight` has shape"),
        ("tokenizer.ggml.pre", Value::String("jais".into()), "Set `model.tokenizer`"),
    ] {
        let mut contents = exported.contents();
        contents.keys.insert(key.into(), value);
        contents.write(&other);
        assert!(refusal(&other).contains(cause), "{}", refusal(&other));
    }

    let mut bytes = fs::read(exported.path("model.gguf")).unwrap();
    let name = b"blk.1.ffn_up.weight";
    let type_at = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4 + 2 * 8;
    bytes[type_at] = 23;
    fs::write(&other, bytes).unwrap();
    assert!(refusal(&other).contains("\"blk.1.ffn_up.weight\" is stored as IQ4_XS"));
}

#[test]
fn a_damaged_file_is_refused_and_never_panics() {
    let exported = Exported::of(&TinyModel::llama().byte_level());
    let (bytes, other) = (fs::read(exported.path("model.gguf")).unwrap(), exported.path("other.gguf"));
    let header = Content::read(&mut std::io::Cursor::new(&bytes)).unwrap().tensor_data_offset as usize;
    for len in [4, 20, 100, header - 40, header, bytes.len() - 1] {
        fs::write(&other, &bytes[..len]).unwrap();
        assert!(refusal(&other).contains("cut off or damaged"), "{len}");
    }
    for (text, cause) in [("", "no GGUF"), ("version https://git-lfs.github.com/spec/v1", "git lfs pull")] {
        fs::write(&other, text).unwrap();
        assert!(refusal(&other).contains(cause));
    }
    let spoiled =
        |at: usize, with: &[u8]| fs::write(&other, [&bytes[..at], with, &bytes[at + with.len()..]].concat()).unwrap();
    spoiled(header + 400, &[0xff; 8]);
    assert!(refusal(&other).contains("`token_embd.weight`, in F32, has values that are not finite"));
    spoiled(bytes.len() / 2, &vec![0; bytes.len() / 2]);
    assert!(refusal(&other).contains("is all zeros"));
    // The keys before the vocabulary, and the list of tensors.
    for at in (0..700).chain(header - 700..header).step_by(11) {
        spoiled(at, &[bytes[at] ^ 0x41]);
        if open(&other, None).is_err() {
            refusal(&other);
        }
    }
}
