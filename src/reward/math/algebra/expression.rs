//! The tree of an expression.

use std::collections::BTreeSet;

/// Terms and factors are sorted, so that order makes no difference even to what is too large to evaluate.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Expression {
    /// In decimal digits.
    Number(String),
    Constant(Constant),
    Variable(String),
    Sum(Vec<Expression>),
    Product(Vec<Expression>),
    /// The base and the exponent.
    Power(Box<[Expression; 2]>),
    Call(Function, Vec<Expression>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Constant {
    Pi,
    E,
    I,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Function {
    Ln,
    Sin,
    Cos,
    Arcsin,
    Arccos,
    Arctan,
    Abs,
    Floor,
    Max,
    Gcd,
    Factorial,
    Binomial,
}

impl Expression {
    pub fn number(digits: &str) -> Self {
        Self::Number(digits.to_owned())
    }

    pub fn sum(terms: Vec<Self>) -> Self {
        let flat = terms.into_iter().flat_map(|term| if let Self::Sum(inner) = term { inner } else { vec![term] });
        Self::sorted(flat.collect(), Self::Sum)
    }

    pub fn product(factors: Vec<Self>) -> Self {
        let flat = factors.into_iter().flat_map(|one| if let Self::Product(inner) = one { inner } else { vec![one] });
        Self::sorted(flat.collect(), Self::Product)
    }

    fn sorted(mut operands: Vec<Self>, operation: fn(Vec<Self>) -> Self) -> Self {
        operands.sort();
        if operands.len() == 1 { operands.remove(0) } else { operation(operands) }
    }

    pub fn negated(self) -> Self {
        Self::product(vec![Self::number("-1"), self])
    }

    pub fn minus(self, other: Self) -> Self {
        Self::sum(vec![self, other.negated()])
    }

    pub fn power(self, exponent: Self) -> Self {
        Self::Power(Box::new([self, exponent]))
    }

    pub fn inverse(self) -> Self {
        self.power(Self::number("-1"))
    }

    pub fn is_inverse(&self) -> bool {
        matches!(self, Self::Power(parts) if parts[1] == Self::number("-1"))
    }

    pub fn over(self, divisor: Self) -> Self {
        Self::product(vec![self, divisor.inverse()])
    }

    pub fn through(self, function: Function) -> Self {
        Self::Call(function, vec![self])
    }

    /// Whether `test` holds for this expression or for any inside it.
    pub fn any(&self, test: &mut impl FnMut(&Self) -> bool) -> bool {
        let operands = match self {
            Self::Number(_) | Self::Constant(_) | Self::Variable(_) => &[],
            Self::Sum(operands) | Self::Product(operands) | Self::Call(_, operands) => operands.as_slice(),
            Self::Power(operands) => operands.as_slice(),
        };
        test(self) || operands.iter().any(|operand| operand.any(test))
    }

    pub fn is_constant(&self) -> bool {
        !self.any(&mut |part| matches!(part, Self::Variable(_)))
    }

    pub fn variable_count(&self) -> usize {
        let mut names = BTreeSet::new();
        self.any(&mut |part| {
            if let Self::Variable(name) = part {
                names.insert(name.clone());
            }
            false
        });
        names.len()
    }
}
