//! A stand-in for a card: an interpreter that sees only the package, and takes a cycle for each instruction.

use package::{Instruction::*, Package, Register, MEMORY_WORDS, REGISTERS};

const WATCHDOG_CYCLES: u64 = 1_000_000;

pub struct Card {
    /// A word has no value until it is written.
    memory: Vec<Option<i32>>,
    registers: [i32; REGISTERS],
    pub cycles: u64,
}

impl Card {
    pub fn run(package: &Package, input: &[i32]) -> Result<Card, String> {
        let mut card = Card {
            memory: vec![None; MEMORY_WORDS],
            registers: [0; REGISTERS],
            cycles: 0,
        };
        for (start, values) in [(0, &package.weights[..]), (package.input, input)] {
            for (offset, &value) in values.iter().enumerate() {
                card.write(start + offset, value)?;
            }
        }
        for call in &package.calls {
            let code = package
                .kernels
                .get(&call.kernel)
                .ok_or(format!("{} is missing", call.kernel))?;
            card.registers[..3].copy_from_slice(&call.arguments.map(|address| address as i32));
            card.execute(code)
                .map_err(|fault| format!("{}: {fault}", call.kernel))?;
        }
        Ok(card)
    }

    pub fn read(&self, address: usize) -> Result<i32, String> {
        let word = self.memory.get(address).copied().flatten();
        word.ok_or_else(|| format!("nothing was written at {address}"))
    }

    fn write(&mut self, address: usize, value: i32) -> Result<(), String> {
        let word = self.memory.get_mut(address);
        *word.ok_or_else(|| format!("{address} is outside memory"))? = Some(value);
        Ok(())
    }

    fn advance(&mut self, pointer: Register) -> usize {
        let address = self.registers[pointer];
        self.registers[pointer] = address.wrapping_add(1);
        address as usize
    }

    fn execute(&mut self, code: &[package::Instruction]) -> Result<(), String> {
        let mut next = 0;
        while let Some(&instruction) = code.get(next) {
            next += 1;
            self.cycles += 1;
            if self.cycles > WATCHDOG_CYCLES {
                return Err("it does not stop".into());
            }
            let r = &mut self.registers;
            match instruction {
                Set(a, n) => r[a] = n,
                Add(a, n) => r[a] = r[a].wrapping_add(n),
                Shift(a, n) => r[a] = r[a].wrapping_shr(n as u32),
                Max(a, b) => r[a] = r[a].max(r[b]),
                Mac(a, b, c) => r[a] = r[a].wrapping_add(r[b].wrapping_mul(r[c])),
                Loop(a, to) => {
                    r[a] = r[a].wrapping_sub(1);
                    if r[a] != 0 {
                        next = to;
                    }
                }
                Load(a, pointer) => {
                    let address = self.advance(pointer);
                    self.registers[a] = self.read(address)?;
                }
                Store(a, pointer) => {
                    let address = self.advance(pointer);
                    self.write(address, self.registers[a])?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(code: &str) -> Result<i32, String> {
        let package = format!("ports 1 2\ncall k 1 2 0\nweights 6\nkernel k\n{code}").parse()?;
        Card::run(&package, &[7])?.read(2)
    }

    #[test]
    fn it_multiplies() {
        assert_eq!(
            run("load r4 r0\nload r5 r2\nmac r3 r4 r5\nstore r3 r1"),
            Ok(42)
        );
    }

    #[test]
    fn it_traps() {
        assert_eq!(run("load r4 r1"), Err("k: nothing was written at 2".into()));
        assert_eq!(
            run("set r4 2\nloop r4 0"),
            Err("k: it does not stop".into())
        );
    }
}
