//! A folder of kernels that checks its own entries, so it may outlive any change to the compiler.
//!
//! An entry's first line is a digest of the generator's source, the kernel's name and the rest of the
//! entry. One that is stale, damaged or half written does not match, and is generated again.

use crate::Kernel;
use package::Instruction;
use std::path::PathBuf;
use std::{fs, io};

const GENERATOR: &str = include_str!("generate.rs");

pub struct Cache {
    folder: PathBuf,
    generator: &'static str,
    pub generated: usize,
}

impl Cache {
    pub fn new(folder: impl Into<PathBuf>) -> Cache {
        Cache {
            folder: folder.into(),
            generator: GENERATOR,
            generated: 0,
        }
    }

    pub fn get(&mut self, kernel: Kernel) -> io::Result<Vec<Instruction>> {
        let name = kernel.name();
        if let Some(code) = self.read(&name) {
            return Ok(code);
        }
        let code = kernel.generate();
        let text: String = code
            .iter()
            .map(|instruction| format!("{instruction}\n"))
            .collect();
        fs::create_dir_all(&self.folder)?;
        fs::write(
            self.folder.join(&name),
            format!("{}\n{text}", self.seal(&name, &text)),
        )?;
        self.generated += 1;
        Ok(code)
    }

    fn read(&self, name: &str) -> Option<Vec<Instruction>> {
        let entry = fs::read_to_string(self.folder.join(name)).ok()?;
        let (seal, text) = entry.split_once('\n')?;
        if seal != self.seal(name, text) {
            return None;
        }
        text.lines().map(|line| line.parse().ok()).collect()
    }

    /// FNV-1a, which is enough against accidents.
    fn seal(&self, name: &str, text: &str) -> String {
        let sealed = [self.generator, package::SOURCE, name, text].join("\0");
        let digest = sealed
            .bytes()
            .fold(0xcbf2_9ce4_8422_2325_u64, |digest, byte| {
                (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
            });
        format!("{digest:016x}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sound_entry_of_this_generator_is_used() {
        let folder = std::env::temp_dir().join(format!("kernels-{}", std::process::id()));
        let kernel = Kernel::Relu { outputs: 3 };
        let is_generated = |generator| {
            let mut cache = Cache {
                generator,
                ..Cache::new(&folder)
            };
            assert_eq!(cache.get(kernel).unwrap(), kernel.generate());
            cache.generated == 1
        };
        assert!(is_generated("old"));
        assert!(!is_generated("old"));
        assert!(is_generated("new"));

        let file = folder.join(kernel.name());
        let damaged = fs::read_to_string(&file).unwrap().replace(" 3\n", " 2\n");
        fs::write(&file, damaged).unwrap();
        assert!(is_generated("new"));
        fs::remove_dir_all(folder).unwrap();
    }
}
