//! `compiler MODEL PACKAGE KERNEL_CACHE` chooses each layer's kernel, and lays out the card's memory.

use kernels::{Cache, Kernel};
use model::{Layer, Model, SHIFT};
use package::{Call, Package, MEMORY_WORDS};
use std::error::Error;
use std::{env, fs, process};

fn select(layer: &Layer, inputs: usize) -> Kernel {
    let outputs = layer.outputs(inputs);
    match *layer {
        Layer::Dense(_) => Kernel::Dense {
            inputs,
            outputs,
            shift: SHIFT,
        },
        Layer::Relu => Kernel::Relu { outputs },
        Layer::Pool(size) => Kernel::Pool { size, outputs },
    }
}

/// Weights fill memory from the bottom. The layers' values alternate between two buffers at the top.
fn compile(model: &Model, cache: &mut Cache) -> Result<Package, Box<dyn Error>> {
    let mut widths = vec![model.inputs];
    for (index, layer) in model.layers.iter().enumerate() {
        widths.push(layer.outputs(widths[index]));
    }
    let widest = widths.iter().copied().max().unwrap_or(0);
    let buffer = |index: usize| MEMORY_WORDS.saturating_sub(widest * (1 + index % 2));

    let mut package = Package {
        input: buffer(0),
        output: buffer(model.layers.len()),
        ..Package::default()
    };
    for (index, layer) in model.layers.iter().enumerate() {
        let kernel = select(layer, widths[index]);
        package.kernels.insert(kernel.name(), cache.get(kernel)?);
        package.calls.push(Call {
            kernel: kernel.name(),
            arguments: [buffer(index), buffer(index + 1), package.weights.len()],
        });
        if let Layer::Dense(rows) = layer {
            package.weights.extend(rows.concat());
        }
    }
    let needed = package.weights.len() + 2 * widest;
    if needed > MEMORY_WORDS {
        return Err(format!("it needs {needed} words, and the card has {MEMORY_WORDS}").into());
    }
    Ok(package)
}

fn run(source: &str, output: &str, kernels: &str) -> Result<(), Box<dyn Error>> {
    let mut cache = Cache::new(kernels);
    let package = compile(&Model::parse(&fs::read_to_string(source)?)?, &mut cache)?;
    fs::write(output, package.to_string())?;
    println!(
        "{source}: generated {} of {} kernels",
        cache.generated,
        package.kernels.len()
    );
    Ok(())
}

fn main() {
    let [_, source, output, kernels] = &env::args().collect::<Vec<_>>()[..] else {
        eprintln!("usage: compiler MODEL PACKAGE KERNEL_CACHE");
        process::exit(2);
    };
    if let Err(fault) = run(source, output, kernels) {
        eprintln!("{source}: {fault}");
        process::exit(1);
    }
}
