//! The source language, a chain of layers on vectors of integers, and what a model means.

/// A dense layer's sums are divided by two to this power.
pub const SHIFT: i32 = 4;

#[derive(Debug, PartialEq)]
pub enum Layer {
    /// A row of weights for each output.
    Dense(Vec<Vec<i32>>),
    Relu,
    /// The largest of each run of this many values.
    Pool(usize),
}

#[derive(Debug)]
pub struct Model {
    pub inputs: usize,
    pub layers: Vec<Layer>,
}

/// An endless series of numbers from -8 to 7, for weights and test inputs.
pub fn noise(mut seed: u32) -> impl Iterator<Item = i32> {
    std::iter::repeat_with(move || {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        seed as i32 >> 28
    })
}

fn positive(word: &str) -> Result<usize, String> {
    match word.parse::<u16>() {
        Ok(number) if number > 0 => Ok(number.into()),
        _ => Err(format!("`{word}` is not a number from 1 to 65535")),
    }
}

impl Layer {
    fn parse(words: &[&str], inputs: usize) -> Result<Layer, String> {
        match words {
            ["dense", outputs, "seed", seed] => {
                let mut weights = noise(positive(seed)? as u32);
                let rows = (0..positive(outputs)?).map(|_| weights.by_ref().take(inputs).collect());
                Ok(Layer::Dense(rows.collect()))
            }
            ["relu"] => Ok(Layer::Relu),
            ["pool", size] => match positive(size)? {
                size if inputs % size == 0 => Ok(Layer::Pool(size)),
                size => Err(format!("{size} does not divide the width, {inputs}")),
            },
            _ => Err("expected `dense N seed N`, `relu` or `pool N`".into()),
        }
    }

    pub fn outputs(&self, inputs: usize) -> usize {
        match self {
            Layer::Dense(rows) => rows.len(),
            Layer::Relu => inputs,
            Layer::Pool(size) => inputs / size,
        }
    }

    fn apply(&self, values: Vec<i32>) -> Vec<i32> {
        let dot = |row: &Vec<i32>| {
            let products = row.iter().zip(&values).map(|(w, x)| w.wrapping_mul(*x));
            products.fold(0, i32::wrapping_add) >> SHIFT
        };
        match self {
            Layer::Dense(rows) => rows.iter().map(dot).collect(),
            Layer::Relu => values.iter().map(|&x| x.max(0)).collect(),
            Layer::Pool(size) => values
                .chunks(*size)
                .filter_map(|run| run.iter().copied().max())
                .collect(),
        }
    }
}

impl Model {
    pub fn parse(text: &str) -> Result<Model, String> {
        let mut model = Model {
            inputs: 0,
            layers: Vec::new(),
        };
        let mut width = 0;
        for (index, line) in text.lines().enumerate() {
            let located = |fault: String| format!("line {}: {fault}", index + 1);
            let words: Vec<_> = line
                .split_whitespace()
                .take_while(|word| !word.starts_with('#'))
                .collect();
            match (width, &words[..]) {
                (_, []) => {}
                (0, ["input", size]) => {
                    width = positive(size).map_err(located)?;
                    model.inputs = width;
                }
                (0, _) => return Err(located("expected `input N`".into())),
                _ => {
                    let layer = Layer::parse(&words, width).map_err(located)?;
                    width = layer.outputs(width);
                    model.layers.push(layer);
                }
            }
        }
        if model.layers.is_empty() {
            return Err("the model has no layers".into());
        }
        Ok(model)
    }

    /// The right answer, which owes nothing to the compiler.
    pub fn evaluate(&self, input: &[i32]) -> Vec<i32> {
        self.layers
            .iter()
            .fold(input.to_vec(), |values, layer| layer.apply(values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_apply_in_order() {
        let model = Model::parse("input 4 # wide\n\npool 2\nrelu").unwrap();
        assert_eq!(model.evaluate(&[-3, -1, 5, 2]), [0, 5]);
    }

    #[test]
    fn a_fault_names_its_line() {
        let fault = Model::parse("input 4\ndense 3 seed 1\npool 2").unwrap_err();
        assert_eq!(fault, "line 3: 2 does not divide the width, 3");
    }
}
