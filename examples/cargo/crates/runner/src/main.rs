//! `runner PACKAGE MODEL` runs a package on the card, and fails unless its answers are the model's.

mod card;

use card::Card;
use model::{noise, Model};
use package::Package;
use std::error::Error;
use std::{env, fs, process};

const TRIALS: u32 = 16;

/// Returns the most cycles that a trial took.
fn check(package: &str, model: &str) -> Result<u64, Box<dyn Error>> {
    let package: Package = fs::read_to_string(package)?.parse()?;
    let model = Model::parse(&fs::read_to_string(model)?)?;
    let mut cycles = 0;
    for trial in 0..TRIALS {
        let input: Vec<_> = noise(trial).take(model.inputs).map(|x| 16 * x).collect();
        let card = Card::run(&package, &input)?;
        for (index, right) in model.evaluate(&input).into_iter().enumerate() {
            let given = card.read(package.output + index)?;
            if given != right {
                return Err(format!(
                    "in trial {trial}, output {index} is {given} and should be {right}"
                )
                .into());
            }
        }
        cycles = cycles.max(card.cycles);
    }
    Ok(cycles)
}

fn main() {
    let [_, package, model] = &env::args().collect::<Vec<_>>()[..] else {
        eprintln!("usage: runner PACKAGE MODEL");
        process::exit(2);
    };
    match check(package, model) {
        Ok(cycles) => println!("{package}: {TRIALS} trials are right, cycles={cycles}"),
        Err(fault) => {
            eprintln!("{package}: {fault}");
            process::exit(1);
        }
    }
}
