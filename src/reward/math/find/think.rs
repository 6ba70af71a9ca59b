//! Think blocks, in which no answer counts.

/// Whether the completion starts inside a think block. A prompt that only mentions the tag opens none.
pub fn leaves_think_open(prompt: &str) -> bool {
    let Some((before, after)) = prompt.rsplit_once("<think>") else { return false };
    let starts_a_turn = before.trim_end_matches(' ').ends_with(['\n', '>']) || before.trim_end().ends_with("ssistant:");
    !after.contains("</think>") && (after.trim().is_empty() || starts_a_turn)
}

/// `None` while a think block is open.
pub fn after_thinking(completion: &str, thinking: bool) -> Option<&str> {
    let text = match completion.rsplit_once("</think>") {
        Some((_, text)) => text,
        None if thinking => return None,
        None => completion,
    };
    (!text.contains("<think>")).then_some(text)
}
