//! The functions that an answer can name, in terms of the few that are evaluated.

use super::expression::{Constant, Expression, Function};

/// `name` of `x`, raised to `exponent` as in `\sin^2 x`. The exponent -1 names the inverse function.
pub fn named(name: &str, exponent: Option<Expression>, x: Expression) -> Option<Expression> {
    match exponent {
        None => plain(name, x),
        Some(exponent) if exponent == Expression::number("1").negated() => plain(&format!("arc{name}"), x),
        Some(exponent) => Some(plain(name, x)?.power(exponent)),
    }
}

fn plain(name: &str, x: Expression) -> Option<Expression> {
    let two = Expression::number("2");
    Some(match name {
        "sin" => x.through(Function::Sin),
        "cos" => x.through(Function::Cos),
        "tan" => x.clone().through(Function::Sin).over(x.through(Function::Cos)),
        "cot" => x.clone().through(Function::Cos).over(x.through(Function::Sin)),
        "sec" => x.through(Function::Cos).inverse(),
        "csc" => x.through(Function::Sin).inverse(),
        "arcsin" => x.through(Function::Arcsin),
        "arccos" => x.through(Function::Arccos),
        "arctan" => x.through(Function::Arctan),
        "arccot" => x.inverse().through(Function::Arctan),
        "sinh" => exp(x.clone()).minus(exp(x.negated())).over(two),
        "cosh" => Expression::sum(vec![exp(x.clone()), exp(x.negated())]).over(two),
        "tanh" => plain("sinh", x.clone())?.over(plain("cosh", x)?),
        "exp" => exp(x),
        "ln" => x.through(Function::Ln),
        "log" | "lg" => logarithm(Expression::number("10"), x),
        _ => return None,
    })
}

fn exp(x: Expression) -> Expression {
    Expression::Constant(Constant::E).power(x)
}

pub fn logarithm(base: Expression, x: Expression) -> Expression {
    x.through(Function::Ln).over(base.through(Function::Ln))
}

pub fn ceiling(x: Expression) -> Expression {
    x.negated().through(Function::Floor).negated()
}

/// `\max`, `\min`, `gcd` or `lcm`.
pub fn of_two(name: &str, x: Expression, y: Expression) -> Option<Expression> {
    Some(match name {
        "\\max" => Expression::Call(Function::Max, vec![x, y]),
        "\\min" => Expression::Call(Function::Max, vec![x.negated(), y.negated()]).negated(),
        "gcd" => Expression::Call(Function::Gcd, vec![x, y]),
        "lcm" => Expression::product(vec![x.clone(), y.clone()]).over(of_two("gcd", x, y)?),
        _ => return None,
    })
}

pub fn binomial(total: Expression, chosen: Expression) -> Expression {
    Expression::Call(Function::Binomial, vec![total, chosen])
}
