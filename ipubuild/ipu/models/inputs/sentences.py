"""What a text tower is calibrated and validated on, unless its rule names other inputs."""

CALIBRATION = (
    "a dog",
    "a photo of a red bicycle leaning against a brick wall",
    "Two children are flying a kite on a windy beach.",
    "an oil painting of sunflowers in a blue vase",
    "aerial view of a motorway junction at night, with light trails",
    "a bowl of noodles with egg and spring onions",
    "Screenshot of a spreadsheet: sales for 2019, 2020 & 2021",
    "portrait of an elderly woman who is laughing",
    "snow",
    "ein Zug fährt über eine alte Brücke",
    "Men's waterproof hiking boots (size 44), brown leather",
    "A crowded market street in the early morning, where traders are stacking crates of oranges, lemons and "
    "melons under striped awnings while a delivery van waits behind a man on a ladder, who is repairing the "
    "sign above a small bakery, and pigeons pick at crumbs between the wet cobblestones near the fountain",
)
VALIDATION = (
    *CALIBRATION[:2],
    "a lighthouse on a cliff during a storm",
    "Is this an X-ray of a broken wrist?",
    "un mercado de flores en la plaza",
    "three zebras drink at a waterhole while a giraffe watches from behind the thorn trees",
)
