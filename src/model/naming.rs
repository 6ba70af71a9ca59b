//! Where a checkpoint keeps its text model. `TensorSpec::name` is always that of a model that stands alone.

/// What stands for `model.` and `lm_head.` in a tensor's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Naming {
    pub body: &'static str,
    head: &'static str,
}

impl Naming {
    pub const ALONE: Self = Self { body: "model.", head: "lm_head." };
    /// A wrapper's modules in transformers 5, by which `peft` names an adapter's tensors.
    pub const WRAPPER_MODULES: Self = Self { body: "model.language_model.", head: "lm_head." };
    /// Wrappers' files have the modules' names, or those of transformers 4.
    pub const WRAPPER_FILES: [Self; 2] =
        [Self { body: "language_model.model.", head: "language_model.lm_head." }, Self::WRAPPER_MODULES];

    pub fn apply(self, name: &str) -> String {
        match name.strip_prefix(Self::ALONE.body) {
            Some(rest) => format!("{}{rest}", self.body),
            None => name.replacen(Self::ALONE.head, self.head, 1),
        }
    }

    pub fn is_text_model(self, name: &str) -> bool {
        name.starts_with(self.body) || name.starts_with(self.head)
    }
}
