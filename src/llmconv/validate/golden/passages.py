"""The text of the built-in prompts: a story, an explanation, code, and a mix of scripts."""

PASSAGES = (
    "The ferry left the island at six, before the bakery had opened, and Marta stood at the rail "
    "with her grandmother's letters in a biscuit tin. She had read them twice. The first time she "
    "had looked for secrets and found only weather, the price of rope, and complaints about a "
    "neighbour's goat. The second time she noticed that every letter was dated on a Thursday, and "
    "that none of them had ever been posted. By the time the mainland showed through the haze she "
    "had decided to find the address, although the street had been renamed twice and the man to "
    "whom they were written would be a hundred and four. The deckhand asked whether she was cold.",
    "Question: Why does a kettle get quieter just before it boils?\nAnswer: At first the water "
    "near the element is much hotter than the rest. Small bubbles of steam form there, rise into "
    "cooler water and collapse, and each collapse makes a click. Thousands of clicks a second add "
    "up to a roar. As the whole kettle nears 100 degrees, the bubbles survive all the way to the "
    "surface, so the clicking stops.\nQuestion: A tank holds 240 litres and loses 15 litres an "
    "hour. How long until a quarter is left?\nAnswer: A quarter is 60 litres, so 180 litres must "
    "drain, and 180 / 15 = 12 hours.\nQuestion: What is the capital of Portugal?\nAnswer:",
    'def merge_intervals(intervals):\n    """Join the intervals that overlap."""\n    merged = []\n'
    "    for start, end in sorted(intervals):\n        if merged and start <= merged[-1][1]:\n"
    "            merged[-1][1] = max(merged[-1][1], end)\n        else:\n"
    "            merged.append([start, end])\n    return merged\n\n"
    "assert merge_intervals([(1, 4), (3, 7), (9, 12)]) == [[1, 7], [9, 12]]\n\n"
    "SELECT city, COUNT(*) AS orders FROM sales WHERE year = 2021 GROUP BY city ORDER BY orders;\n"
    '{"name": "sensor-7", "readings": [20.5, 21.0, 19.75], "active": true}',
    "Notice to passengers: the 14:35 train to the coast will leave from platform 9 today. "
    "Le train de 14 h 35 partira aujourd'hui de la voie 9. Der Zug um 14:35 Uhr fährt heute von "
    "Gleis 9 ab. El tren de las 14:35 saldrá hoy del andén 9. 今天的列车从九号站台出发。\n"
    "Shopping list:\n1. two kilos of potatoes\n2. a jar of mustard\n3. six eggs\n4. batteries\n"
    "Dear colleagues, the meeting planned for Monday has been moved to Wednesday morning, because "
    "the figures for the third quarter will not be ready before then. Please let me know if",
)

# For a server's chat template: a conversation, and a short answer after which a model should stop.
CONVERSATIONS = (
    (
        [{"role": "user", "content": "What is the capital of Portugal?"}],
        "The capital of Portugal is Lisbon.",
    ),
    (
        [
            {"role": "system", "content": "Answer in one word."},
            {"role": "user", "content": "Is snow cold?"},
            {"role": "assistant", "content": "Yes."},
            {"role": "user", "content": "Is fire cold?"},
        ],
        "No.",
    ),
)
