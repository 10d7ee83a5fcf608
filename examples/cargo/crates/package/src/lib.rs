//! The card's instructions, and the package that the compiler writes for it. Both are stored as text.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

/// This crate's source. A cached kernel is valid only for the encoding that wrote it.
pub const SOURCE: &str = include_str!("lib.rs");
pub const MEMORY_WORDS: usize = 4096;
pub const REGISTERS: usize = 8;

/// An index of the card's registers.
pub type Register = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    Set(Register, i32),
    Add(Register, i32),
    Shift(Register, i32),
    /// Reads the word that the second register points to, and advances that register.
    Load(Register, Register),
    /// Writes the word that the second register points to, and advances that register.
    Store(Register, Register),
    Max(Register, Register),
    /// Adds the product of the last two to the first.
    Mac(Register, Register, Register),
    /// Counts the register down, and jumps to this instruction unless it reached zero.
    Loop(Register, usize),
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub kernel: String,
    /// The first three registers: the addresses of the input, the output and the weights.
    pub arguments: [usize; 3],
}

#[derive(Debug, Default, PartialEq)]
pub struct Package {
    pub input: usize,
    pub output: usize,
    /// Loaded at address zero.
    pub weights: Vec<i32>,
    pub calls: Vec<Call>,
    pub kernels: BTreeMap<String, Vec<Instruction>>,
}

fn number<T: FromStr>(word: &str) -> Result<T, String> {
    word.parse().map_err(|_| format!("bad number `{word}`"))
}

fn register(word: &str) -> Result<Register, String> {
    let index = word
        .strip_prefix('r')
        .and_then(|digits| digits.parse().ok());
    index
        .filter(|&index| index < REGISTERS)
        .ok_or(format!("bad register `{word}`"))
}

impl fmt::Display for Instruction {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Set(a, n) => write!(out, "set r{a} {n}"),
            Self::Add(a, n) => write!(out, "add r{a} {n}"),
            Self::Shift(a, n) => write!(out, "shift r{a} {n}"),
            Self::Load(a, b) => write!(out, "load r{a} r{b}"),
            Self::Store(a, b) => write!(out, "store r{a} r{b}"),
            Self::Max(a, b) => write!(out, "max r{a} r{b}"),
            Self::Mac(a, b, c) => write!(out, "mac r{a} r{b} r{c}"),
            Self::Loop(a, to) => write!(out, "loop r{a} {to}"),
        }
    }
}

impl FromStr for Instruction {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["set", a, n] => Self::Set(register(a)?, number(n)?),
            ["add", a, n] => Self::Add(register(a)?, number(n)?),
            ["shift", a, n] => Self::Shift(register(a)?, number(n)?),
            ["load", a, b] => Self::Load(register(a)?, register(b)?),
            ["store", a, b] => Self::Store(register(a)?, register(b)?),
            ["max", a, b] => Self::Max(register(a)?, register(b)?),
            ["mac", a, b, c] => Self::Mac(register(a)?, register(b)?, register(c)?),
            ["loop", a, to] => Self::Loop(register(a)?, number(to)?),
            _ => return Err(format!("bad instruction `{line}`")),
        })
    }
}

impl fmt::Display for Package {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "ports {} {}", self.input, self.output)?;
        for Call {
            kernel,
            arguments: [from, to, weights],
        } in &self.calls
        {
            writeln!(out, "call {kernel} {from} {to} {weights}")?;
        }
        for (name, code) in &self.kernels {
            writeln!(out, "kernel {name}")?;
            code.iter()
                .try_for_each(|instruction| writeln!(out, "  {instruction}"))?;
        }
        for row in self.weights.chunks(32) {
            let words: Vec<_> = row.iter().map(i32::to_string).collect();
            writeln!(out, "weights {}", words.join(" "))?;
        }
        Ok(())
    }
}

impl FromStr for Package {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut package = Package::default();
        let mut current = "";
        for line in text.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["ports", input, output] => {
                    (package.input, package.output) = (number(input)?, number(output)?)
                }
                ["call", kernel, from, to, weights] => package.calls.push(Call {
                    kernel: kernel.into(),
                    arguments: [number(from)?, number(to)?, number(weights)?],
                }),
                ["kernel", name] => current = name,
                ["weights", ref words @ ..] => {
                    for word in words {
                        package.weights.push(number(word)?);
                    }
                }
                _ => package
                    .kernels
                    .entry(current.into())
                    .or_default()
                    .push(line.parse()?),
            }
        }
        Ok(package)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_is_written_as_it_was_read() {
        let text = "ports 2 3\ncall k 2 3 0\nkernel k\n  mac r1 r2 r3\n  loop r4 0\nweights -1 7\n";
        assert_eq!(text.parse::<Package>().unwrap().to_string(), text);
    }

    #[test]
    fn the_card_has_eight_registers() {
        assert!("set r7 0".parse::<Instruction>().is_ok());
        assert!("set r8 0".parse::<Instruction>().is_err());
    }
}
