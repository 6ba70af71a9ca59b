//! The commands, signs and words that the lexer knows.

/// Commands whose argument counts as if it stood alone, and is text.
pub const TEXT_WRAPPERS: &str = "text textbf textit textrm textnormal textsf texttt mathrm mbox";
/// Commands whose argument counts as if it stood alone, and is mathematics.
pub const MATH_WRAPPERS: &str = "mathbf mathit mathsf boldsymbol bm boxed fbox operatorname underline";
/// Commands that only set the layout, and signs of currency.
pub const IGNORED_COMMANDS: &str = "left right middle big Big bigg Bigg bigl bigr Bigl Bigr biggl biggr displaystyle \
                                    textstyle limits rm bf hline quad qquad , ; : ! ( ) [ ] $ euro pounds yen";
pub const IGNORED_SIGNS: &str = "$€£¥₹¢`\"“”\u{200b}\u{feff}";
/// Functions, which are the same with a backslash and without.
pub const FUNCTIONS: &str = "sin cos tan cot sec csc arcsin arccos arctan arccot sinh cosh tanh log lg ln exp gcd lcm";
pub const LETTER_COMMANDS: &str = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi rho sigma tau \
                                   phi chi psi omega Gamma Delta Theta Lambda Sigma Phi Psi Omega hbar ell";
/// Words too short to be told from a product of variables by their looks.
pub const SHORT_WORDS: &str = "no of to is in or if on it be we";

pub const DEGREE_SIGNS: [&str; 7] = ["^\\circ", "^{\\circ}", "{}^{\\circ}", "^{ \\circ }", "^°", "°", "\\degree"];
pub const VULGAR_FRACTIONS: [(char, &str, &str); 6] =
    [('½', "1", "2"), ('⅓', "1", "3"), ('⅔', "2", "3"), ('¼', "1", "4"), ('¾', "3", "4"), ('⅛', "1", "8")];

/// The spelling that we keep, where `text` is another one.
pub fn synonym(text: &str) -> Option<&'static str> {
    Some(match text {
        "\\dfrac" | "\\tfrac" | "\\cfrac" => "\\frac",
        "\\dbinom" | "\\tbinom" => "\\binom",
        "\\times" | "\\cdot" | "\\ast" | "×" | "·" | "⋅" => "*",
        "\\div" | "÷" | "⁄" => "/",
        "−" | "–" | "negative" | "minus" => "-",
        "\\%" => "%",
        "√" | "sqrt" => "\\sqrt",
        "∞" | "inf" | "infinity" => "\\infty",
        "∪" | "\\bigcup" => "\\cup",
        "∈" => "\\in",
        "∀" => "\\forall",
        "\\backslash" => "\\setminus",
        "±" => "\\pm",
        "∓" => "\\mp",
        "≈" | "\\simeq" => "\\approx",
        "\\leq" | "\\leqslant" | "≤" | "⩽" => "\\le",
        "\\geq" | "\\geqslant" | "≥" | "⩾" => "\\ge",
        "\\neq" | "≠" => "\\ne",
        "\\equiv" | "≡" => "=",
        "\\lt" => "<",
        "\\gt" => ">",
        "\\colon" => ":",
        "\\mid" | "\\vert" | "\\lvert" | "\\rvert" => "|",
        "\\lbrace" => "\\{",
        "\\rbrace" => "\\}",
        "\\langle" | "⟨" => "(",
        "\\rangle" | "⟩" => ")",
        "⌊" => "\\lfloor",
        "⌋" => "\\rfloor",
        "⌈" => "\\lceil",
        "⌉" => "\\rceil",
        "\\varnothing" | "∅" => "\\emptyset",
        "\\ldots" | "\\cdots" | "…" => "\\dots",
        "\\overrightarrow" => "\\vec",
        "’" | "\\prime" => "'",
        "\\lor" | "\\vee" | "或" => "or",
        "\\land" | "\\wedge" | "和" => "and",
        "、" => ",",
        "\\AA" | "Å" => "angstrom",
        "π" | "pi" => "\\pi",
        "α" | "alpha" => "\\alpha",
        "β" | "beta" => "\\beta",
        "γ" | "gamma" => "\\gamma",
        "θ" | "theta" | "\\vartheta" => "\\theta",
        "λ" | "lambda" => "\\lambda",
        "μ" | "µ" => "\\mu",
        "ω" | "omega" => "\\omega",
        "Ω" => "\\Omega",
        "ε" | "\\varepsilon" => "\\epsilon",
        "φ" | "\\varphi" => "\\phi",
        _ => return None,
    })
}
