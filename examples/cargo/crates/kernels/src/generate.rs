//! All the code that decides a kernel's instructions. The cache relies on none being elsewhere.

use package::Instruction::{self, *};
use package::Register;

const FROM: Register = 0;
const TO: Register = 1;
const WEIGHTS: Register = 2;
const RESULT: Register = 3;
const VALUE: Register = 4;
const WEIGHT: Register = 5;
const OUTER: Register = 6;
const INNER: Register = 7;

const MOST_UNROLLED: usize = 4;

#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Dense {
        inputs: usize,
        outputs: usize,
        shift: i32,
    },
    Relu {
        outputs: usize,
    },
    Pool {
        size: usize,
        outputs: usize,
    },
}

impl Kernel {
    /// Different kernels have different names.
    pub fn name(self) -> String {
        match self {
            Kernel::Dense {
                inputs,
                outputs,
                shift,
            } => format!("dense-{inputs}-{outputs}-{shift}"),
            Kernel::Relu { outputs } => format!("relu-{outputs}"),
            Kernel::Pool { size, outputs } => format!("pool-{size}-{outputs}"),
        }
    }

    pub fn generate(self) -> Vec<Instruction> {
        let (Kernel::Dense { outputs, .. }
        | Kernel::Relu { outputs }
        | Kernel::Pool { outputs, .. }) = self;
        let mut code = vec![Set(OUTER, outputs as i32)];
        let start = code.len();
        match self {
            Kernel::Dense { inputs, shift, .. } => {
                code.push(Set(RESULT, 0));
                let step = [
                    Load(VALUE, FROM),
                    Load(WEIGHT, WEIGHTS),
                    Mac(RESULT, VALUE, WEIGHT),
                ];
                repeat(&mut code, inputs, &step);
                code.extend([Shift(RESULT, shift), Add(FROM, -(inputs as i32))]);
            }
            Kernel::Relu { .. } => {
                code.extend([Set(RESULT, 0), Load(VALUE, FROM), Max(RESULT, VALUE)])
            }
            Kernel::Pool { size, .. } => {
                code.push(Set(RESULT, i32::MIN));
                repeat(&mut code, size, &[Load(VALUE, FROM), Max(RESULT, VALUE)]);
            }
        }
        code.extend([Store(RESULT, TO), Loop(OUTER, start)]);
        code
    }
}

/// Appends an unrolled loop, and then the steps that are left over.
fn repeat(code: &mut Vec<Instruction>, count: usize, step: &[Instruction]) {
    let rounds = count / MOST_UNROLLED;
    if rounds > 0 {
        code.push(Set(INNER, rounds as i32));
        let start = code.len();
        code.extend(step.repeat(MOST_UNROLLED));
        code.push(Loop(INNER, start));
    }
    code.extend(step.repeat(count % MOST_UNROLLED));
}
