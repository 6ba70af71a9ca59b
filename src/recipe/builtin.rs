//! The recipes inside the binary.

#[derive(Clone, Copy, Debug)]
pub struct Builtin {
    pub name: &'static str,
    pub text: &'static str,
}

impl Builtin {
    pub const SUMS: Self = Self { name: "sums", text: include_str!("../../recipes/sums.toml") };
    pub const SUMS_CPU: Self = Self { name: "sums-cpu", text: include_str!("../../recipes/sums-cpu.toml") };
    pub const ALL: [Self; 6] = [
        Self { name: "gsm8k", text: include_str!("../../recipes/gsm8k.toml") },
        Self { name: "gsm8k-1.7b", text: include_str!("../../recipes/gsm8k-1.7b.toml") },
        Self { name: "gsm8k-smol", text: include_str!("../../recipes/gsm8k-smol.toml") },
        Self::SUMS,
        Self::SUMS_CPU,
        Self { name: "sums-q4", text: include_str!("../../recipes/sums-q4.toml") },
    ];

    /// Takes `gsm8k` or `gsm8k.toml`.
    pub fn find(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|recipe| recipe.name == name.strip_suffix(".toml").unwrap_or(name))
    }

    pub fn names() -> String {
        Self::ALL.map(|recipe| recipe.name).join(", ")
    }

    /// The comment on its first line.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }
}
