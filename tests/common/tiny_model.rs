//! Tiny random models, written as Hugging Face folders. The unit tests include this file too.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
const SPECIAL_TOKENS: [&str; 3] = ["<unk>", "<s>", "</s>"];
const TEMPLATE: &str =
    "{% for m in messages %}<s> {{ m.content }} {% endfor %}{% if add_generation_prompt %}bab{% endif %}";

/// The 108 words of the word-level vocabulary, from `bab` to `zuz`.
pub fn words() -> Vec<String> {
    let consonants = || "bdfgkz".chars();
    let starts = consonants().flat_map(|first| "aou".chars().map(move |vowel| format!("{first}{vowel}")));
    starts.flat_map(|start| consonants().map(move |last| format!("{start}{last}"))).collect()
}

/// Gives the tokenizer in `folder` more special tokens, in the embedding's spare rows. Returns the first one's id.
pub fn add_special_tokens(folder: &Path, tokens: &[&str]) -> u32 {
    let path = folder.join("tokenizer.json");
    let mut tokenizer = tokenizers::Tokenizer::from_file(&path).unwrap();
    tokenizer.add_special_tokens(tokens.iter().map(|&token| tokenizers::AddedToken::from(token, true))).unwrap();
    tokenizer.save(&path, false).unwrap();
    tokenizer.token_to_id(tokens[0]).unwrap()
}

/// Two layers. The only numbers in its vocabulary are 1 and 2, so that chance earns some math reward, and the last
/// rows of its embedding have no token, as in Qwen. Like Llama 3's, its tokenizer and its template each add `<s>`.
#[derive(Clone, Debug)]
pub struct TinyModel {
    /// The whole of `config.json`.
    pub config: Value,
    pub seed: u64,
    pub shards: usize,
    /// Stores a tied head a second time, as Qwen3 does.
    pub stores_tied_head: bool,
    pub chat_template: Option<String>,
    /// Set by the method of that name, which also makes room in the vocabulary.
    pub byte_level: bool,
}

impl TinyModel {
    /// Every row's length divides by 256.
    pub fn qwen3() -> Self {
        Self::new("Qwen3", 256, 2).with("head_dim", 128)
    }

    /// A DeltaNet layer with more value heads than key heads, and then one of gated attention.
    pub fn qwen35() -> Self {
        let keys = [
            ("head_dim", 64),
            ("full_attention_interval", 2),
            ("linear_num_key_heads", 2),
            ("linear_num_value_heads", 8),
            ("linear_key_head_dim", 32),
            ("linear_value_head_dim", 32),
        ];
        let model = Self::new("Qwen3_5", 128, 2).with("model_type", "qwen3_5_text");
        keys.into_iter().fold(model, |model, (key, value)| model.with(key, value))
    }

    pub fn qwen2() -> Self {
        Self::new("Qwen2", 128, 2)
    }

    pub fn llama() -> Self {
        Self::new("Llama", 192, 3)
    }

    pub fn families() -> [Self; 3] {
        [Self::qwen3(), Self::qwen2(), Self::llama()]
    }

    fn new(family: &str, hidden: usize, heads: usize) -> Self {
        let config = json!({
            "architectures": [format!("{family}ForCausalLM")], "model_type": family.to_lowercase(),
            "hidden_size": hidden, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 128,
            "num_attention_heads": heads, "num_key_value_heads": 1, "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": true,
            "bos_token_id": BOS, "eos_token_id": EOS, "torch_dtype": "bfloat16",
        });
        Self {
            config,
            seed: 0,
            shards: 1,
            stores_tied_head: false,
            chat_template: Some(TEMPLATE.into()),
            byte_level: false,
        }
    }

    /// Sets a key of `config.json`. The weights follow it.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.config[key] = value.into();
        self
    }

    /// Takes a byte-level BPE tokenizer, as real models have, which encodes any text.
    pub fn byte_level(self) -> Self {
        Self { byte_level: true, ..self }.with("vocab_size", 320)
    }

    pub fn write(&self, folder: &Path) {
        fs::create_dir_all(folder).unwrap();
        let write_json = |name: &str, value: &Value| fs::write(folder.join(name), format!("{value:#}")).unwrap();
        write_json("config.json", &self.config);
        write_json("tokenizer.json", &self.tokenizer());
        let settings = json!({
            "tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>",
            "chat_template": self.chat_template,
        });
        write_json("tokenizer_config.json", &settings);

        let tensors: Vec<_> =
            self.shapes().into_iter().map(|(name, shape)| (self.values(&name, &shape), name, shape)).collect();
        let mut weight_map = BTreeMap::new();
        for (shard, part) in tensors.chunks(tensors.len().div_ceil(self.shards)).enumerate() {
            let file = match self.shards {
                1 => "model.safetensors".into(),
                shards => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let views = part
                .iter()
                .map(|(bytes, name, shape)| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
            fs::write(folder.join(&file), safetensors::serialize(views, None).unwrap()).unwrap();
            weight_map.extend(part.iter().map(|(_, name, _)| (name, file.clone())));
        }
        if self.shards > 1 {
            write_json("model.safetensors.index.json", &json!({"metadata": {}, "weight_map": weight_map}));
        }
    }

    fn is_tied(&self) -> bool {
        self.config["tie_word_embeddings"] == true
    }

    fn is_qwen35(&self) -> bool {
        self.config["model_type"] == "qwen3_5_text"
    }

    fn size(&self, key: &str) -> Option<usize> {
        self.config[key].as_u64().map(|size| size as usize)
    }

    fn attention_shapes(&self, hidden: usize) -> Vec<(&'static str, Vec<usize>)> {
        let [heads, kv_heads] = ["num_attention_heads", "num_key_value_heads"].map(|key| self.size(key).unwrap());
        let head = self.size("head_dim").unwrap_or(hidden / heads);
        let (q, kv) = (heads * head, kv_heads * head);
        let mut shapes = vec![
            ("self_attn.q_proj.weight", vec![if self.is_qwen35() { 2 * q } else { q }, hidden]),
            ("self_attn.k_proj.weight", vec![kv, hidden]),
            ("self_attn.v_proj.weight", vec![kv, hidden]),
            ("self_attn.o_proj.weight", vec![hidden, q]),
        ];
        let vectors: &[_] = match self.config["model_type"].as_str() {
            Some("qwen3" | "qwen3_5_text") => &[("self_attn.q_norm.weight", head), ("self_attn.k_norm.weight", head)],
            Some("qwen2") => {
                &[("self_attn.q_proj.bias", q), ("self_attn.k_proj.bias", kv), ("self_attn.v_proj.bias", kv)]
            }
            _ => &[],
        };
        shapes.extend(vectors.iter().map(|&(name, length)| (name, vec![length])));
        shapes
    }

    fn delta_net_shapes(&self, hidden: usize) -> Vec<(&'static str, Vec<usize>)> {
        let [key_heads, heads, key_dim, dim] = ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"]
            .map(|key| self.size(&format!("linear_{key}")).unwrap());
        let channels = 2 * key_heads * key_dim + heads * dim;
        vec![
            ("linear_attn.in_proj_qkv.weight", vec![channels, hidden]),
            ("linear_attn.in_proj_z.weight", vec![heads * dim, hidden]),
            ("linear_attn.in_proj_b.weight", vec![heads, hidden]),
            ("linear_attn.in_proj_a.weight", vec![heads, hidden]),
            ("linear_attn.out_proj.weight", vec![hidden, heads * dim]),
            ("linear_attn.conv1d.weight", vec![channels, 1, 4]),
            ("linear_attn.A_log", vec![heads]),
            ("linear_attn.dt_bias", vec![heads]),
            ("linear_attn.norm.weight", vec![dim]),
        ]
    }

    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let [hidden, inner, vocab, layers] =
            ["hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers"].map(|key| self.size(key).unwrap());
        let mlp = [
            ("post_attention_layernorm.weight", vec![hidden]),
            ("mlp.gate_proj.weight", vec![inner, hidden]),
            ("mlp.up_proj.weight", vec![inner, hidden]),
            ("mlp.down_proj.weight", vec![hidden, inner]),
        ];
        let mut shapes =
            vec![("model.embed_tokens.weight".into(), vec![vocab, hidden]), ("model.norm.weight".into(), vec![hidden])];
        for index in 0..layers {
            let is_linear = self.size("full_attention_interval").is_some_and(|interval| (index + 1) % interval != 0);
            let mixer = if is_linear { self.delta_net_shapes(hidden) } else { self.attention_shapes(hidden) };
            let layer = [("input_layernorm.weight", vec![hidden])].into_iter().chain(mixer).chain(mlp.clone());
            shapes.extend(layer.map(|(name, shape)| (format!("model.layers.{index}.{name}"), shape)));
        }
        if self.stores_tied_head || !self.is_tied() {
            shapes.push(("lm_head.weight".into(), vec![vocab, hidden]));
        }
        shapes
    }

    /// Uniform bf16 values that depend on the seed and the tensor's name alone.
    fn values(&self, name: &str, shape: &[usize]) -> Vec<u8> {
        let name = if name == "lm_head.weight" && self.is_tied() { "model.embed_tokens.weight" } else { name };
        let mean = match name {
            // A state then lasts for some tens of tokens.
            _ if name.ends_with("A_log") => -3.0,
            _ if name.ends_with(if self.is_qwen35() { "linear_attn.norm.weight" } else { "norm.weight" }) => 1.0,
            _ => 0.0,
        };
        let reach = if shape.len() == 2 { 0.1 } else { 0.35 };
        let stream = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), self.seed);
        let value = |index: usize| {
            let bits = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), stream);
            bf16::from_f32(mean + reach * f32::from(bits as i16) / 32_768.0).to_le_bytes()
        };
        (0..shape.iter().product()).flat_map(value).collect()
    }

    fn tokenizer(&self) -> Value {
        let numbered = |tokens: Vec<String>| -> Map<_, _> {
            SPECIAL_TOKENS.map(String::from).into_iter().chain(tokens).zip((0..).map(Value::from)).collect()
        };
        let (model, pre_tokenizer, decoder) = if self.byte_level {
            let merges = [["b", "a"], ["ba", "b"], ["Ġ", "bab"], ["Ġ", "1"], ["Ġ", "2"]];
            let mut tokens: Vec<String> = ByteLevel::alphabet().into_iter().map(String::from).collect();
            tokens.sort();
            tokens.extend(merges.map(|pair| pair.concat()));
            let bytes =
                json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
            (json!({"type": "BPE", "vocab": numbered(tokens), "merges": merges}), bytes.clone(), bytes)
        } else {
            let numbers = ["1", "$1", "1.", "1.0", "2", "$2", "2.", "2.0"].map(String::from);
            let vocab = numbered(numbers.into_iter().chain(words()).collect());
            (
                json!({"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}),
                json!({"type": "WhitespaceSplit"}),
                Value::Null,
            )
        };
        let added = SPECIAL_TOKENS.iter().zip(0..).map(|(content, id)| {
            json!({
                "id": id, "content": content, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        });
        let with_bos = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        json!({
            "version": "1.0", "added_tokens": added.collect::<Vec<_>>(), "normalizer": null,
            "pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model,
            "post_processor": {
                "type": "TemplateProcessing", "single": with_bos, "pair": with_bos,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
            },
        })
    }
}
