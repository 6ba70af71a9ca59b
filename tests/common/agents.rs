//! A tiny model that chance makes call tools, and agents for it.

use tokenizers::{AddedToken, Tokenizer};

use super::{Project, TinyModel};

const TEMPLATE: &str = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}\
    {% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>\n{% endfor %}\
    {% if add_generation_prompt %}<s>assistant:{% endif %}";

const RECIPE: &str = r#"steps = 2
device = "cpu"
model.name = "model"
data.train = "train.jsonl"
optimizer.lr = 1e-3
log.samples = -1
rollout = { prompts = 3, answers = 4, max_tokens = 20 }

[agent]
max_turns = 3
max_context = 600
"#;

const TOOLS: &str = r#"
import asyncio, random, time

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    time.sleep(random.random() / 50)
    return a + b

async def fail() -> str:
    await asyncio.sleep(random.random() / 50)
    raise ValueError("out of order")

class Game:
    def reset(self, answer, **row):
        self.total = 0
        text = f" Reach {answer}."
        return text if answer == "1" else [{"type": "text", "text": text}]

    def add(self, a: int, b: int) -> int:
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total % 3
"#;

/// `chat(messages)` returns the status and the body.
const CLIENT: &str = r#"
import json, urllib.error, urllib.request

def client(base_url, api_key):
    def chat(messages, **more):
        body = json.dumps({"messages": messages, **more}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        try:
            return 200, json.load(urllib.request.urlopen(request))
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)
    return chat

def user(text):
    return {"role": "user", "content": text}

def reply(response):
    return response[1]["choices"][0]["message"]
"#;

pub const WITH_TOOLS: [&str; 2] =
    ["agent.tools=['tools.py:add', 'tools.py:fail']", "reward=[{kind='regex', pattern='[a-m]'}]"];

/// A tenth of its tokens are whole calls, of which some fail, and a sixteenth end the reply.
pub fn project(model: TinyModel) -> Project {
    let model = TinyModel { chat_template: Some(TEMPLATE.into()), ..model.byte_level() };
    let project = Project::new(&model.with("eos_token_id", Vec::from_iter(300..320)));
    let call = |number: usize| match number % 8 {
        0 => r#"{"name": "fail"}"#.to_owned(),
        1 => format!("{number} is no JSON"),
        _ => format!(r#"{{"name": "add", "arguments": {{"a": {number}, "b": 1}}}}"#),
    };
    let calls = (0..34).map(|number| format!("<tool_call>{}{}</tool_call>", call(number), " ".repeat(number / 8)));
    let mut tokenizer = Tokenizer::from_file(project.path("model/tokenizer.json")).unwrap();
    tokenizer.add_tokens(calls.map(|call| AddedToken::from(call, false))).unwrap();
    tokenizer.save(project.path("model/tokenizer.json"), false).unwrap();
    for (name, text) in [("recipe.toml", RECIPE), ("tools.py", TOOLS), ("client.py", CLIENT)] {
        project.write(name, text);
    }
    project
}
