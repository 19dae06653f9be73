"""The built-in calibration text. It shares nothing with the prompts that `validate` uses."""

DOCUMENTS = (
    "The town council voted 7 to 4 on Tuesday night to close the old stone bridge to lorries, "
    "after engineers reported cracks in two of its five arches. Haulage firms say that the detour "
    'adds eleven miles to every trip and will cost them about $340,000 a year. "Nobody wants to '
    'be the one who signs for it when it falls," the mayor said. A new crossing has been '
    "promised since 1998, but the regional government has twice withdrawn its share of the money. "
    "Shopkeepers on the east bank, who expect fewer deliveries and quieter streets, are divided.",
    "Photosynthesis is the process by which plants, algae and some bacteria turn light into "
    "chemical energy. In the thylakoid membranes of a chloroplast, chlorophyll absorbs photons and "
    "uses their energy to split water, releasing oxygen and producing ATP and NADPH. These then "
    "drive the Calvin cycle, in which the enzyme RuBisCO fixes carbon dioxide into sugars. The "
    "overall reaction is 6 CO2 + 6 H2O -> C6H12O6 + 6 O2. Most crops store little more than one "
    "percent of the sunlight that reaches them, partly because RuBisCO also reacts with oxygen.",
    '"You\'re late," said the old man, without looking up from the clock that he was mending.\n'
    '"I know. I\'m sorry. They wouldn\'t let me through the gate."\n"Did you bring it?"\n'
    "She hesitated, then laid the key on the bench between the springs and the tiny brass screws. "
    "It was smaller than he remembered. Outside, the rain had turned to sleet, and somebody was "
    'dragging a ladder across the yard.\n"Well," he said at last, "we\'d better go and see '
    'what your father thought was worth hiding for thirty years."',
    "import csv\nfrom collections import defaultdict\n\n\nclass Inventory:\n"
    "    def __init__(self, path: str) -> None:\n        self.stock = defaultdict(int)\n"
    '        with open(path, newline="") as file:\n            for row in csv.DictReader(file):\n'
    '                self.stock[row["sku"]] += int(row["count"])\n\n'
    "    def take(self, sku, count=1):\n        # Never let the stock go negative.\n"
    "        if self.stock[sku] < count:\n"
    '            raise ValueError(f"only {self.stock[sku]} of {sku} left")\n'
    "        self.stock[sku] -= count\n        return self.stock[sku]\n",
    "7.2 Termination. Either party may end this Agreement by giving ninety (90) days' written "
    "notice. If the Supplier fails to remedy a material breach within thirty days of being "
    "notified of it, the Customer may terminate immediately, and shall be refunded any fees paid "
    "in advance.\n7.3 Liability. Nothing in this Agreement limits liability for fraud or for "
    "personal injury. Subject to that, neither party is liable for indirect loss, including loss "
    "of profit, however it arises.\nALL OTHER WARRANTIES, EXPRESS OR IMPLIED, ARE EXCLUDED.",
    "La bibliothèque municipale restera fermée pendant les travaux, mais les livres réservés "
    "pourront être retirés à la mairie. Wegen des starken Schneefalls bleiben die Schulen morgen "
    "geschlossen, und die Eltern werden gebeten, ihre Kinder zu Hause zu betreuen. Mi abuela "
    "siempre decía que el secreto de una buena sopa es la paciencia. Вчера мы долго гуляли по "
    "городу и вернулись домой очень поздно. 这家餐厅的面条很好吃，而且价格也不贵。"  # noqa: RUF001
    "週末は友達と山に登る予定です。 Ieri sera abbiamo visto un film molto lungo.",
    "# Installing the agent\n\n1. Download the archive and unpack it into `/opt/agent`.\n"
    "2. Copy `agent.example.yaml` to `agent.yaml`, and set **interval** and **retries**.\n\n"
    "```bash\ntar -xzf agent-2.4.1.tar.gz -C /opt && systemctl enable --now agent\n```\n\n"
    "| Setting | Default | Meaning |\n|---|---|---|\n| interval | 30s | time between checks |\n"
    "| retries | 5 | attempts before an alert |\n\n"
    "2023-04-17 09:12:44 WARN [pool-3] connection reset by peer, retrying in 250 ms (2/5)\n"
    '<ul class="menu"><li><a href="/help?page=2">Help</a></li></ul>',
    "By the middle of the fourteenth century, the cities of northern Italy had grown rich on wool, "
    "banking and the trade in spices. The plague of 1348 killed perhaps half of their people "
    "within a few months. Wages rose, land fell out of use, and laws that tried to hold labourers "
    "to their old terms were widely ignored. Historians still disagree about whether the disaster "
    "hastened the changes that followed or merely revealed them; what is clear is that those who "
    "survived ate better, married later and owned more than their grandparents had.",
)

CHATS = (
    (
        "Can you explain the difference between a mortgage's interest rate and its APR?",
        "Of course. The interest rate is what the lender charges each year on the money that you "
        "still owe. The APR adds the fees, such as points and closing costs, and spreads them over "
        "the life of the loan, so it is usually a little higher. Use the rate to work out your "
        "monthly payment, and the APR to compare offers. If you expect to sell within a few years, "
        "give more weight to the fees, because you will have less time to earn them back.",
    ),
    (
        "Write a JavaScript function that retries a failed request up to three times.",
        "Here is one that waits longer after each failure:\n\n```js\n"
        "async function retry(request, attempts = 3) {\n  for (let i = 0; ; i++) {\n    try {\n"
        "      return await request();\n    } catch (error) {\n"
        "      if (i + 1 >= attempts) throw error;\n"
        "      await new Promise((done) => setTimeout(done, 200 * 2 ** i));\n    }\n  }\n}\n```\n\n"
        "Only retry requests that are safe to repeat.",
    ),
    (
        "Solve 3x^2 - 10x + 8 = 0, and show your steps.",
        "Use the quadratic formula, $x = \\frac{-b \\pm \\sqrt{b^2 - 4ac}}{2a}$, with a = 3, "
        "b = -10 and c = 8.\n\nStep 1: the discriminant is 100 - 96 = 4, and its root is 2.\n"
        "Step 2: so x = (10 + 2) / 6 = 2, or x = (10 - 2) / 6 = 4/3.\n"
        "Step 3: check the first: 3 * 4 - 20 + 8 = 0.\n\nThe solutions are **x = 2** and "
        "**x = 4/3**.",
    ),
    (
        "my order #48213 still hasnt arrived and its been 3 weeks!! can i just get a refund",
        "I'm sorry about the long wait; three weeks is far more than it should take. I can't see "
        "your account from here, but this usually works:\n\n- Open the tracking link in your "
        "confirmation email, and note the last scan.\n- Contact the seller with the order number, "
        "and ask for a refund or a replacement.\n- If they don't reply within a few days, dispute "
        "the payment with your bank.\n\nWould you like me to draft the message?",
    ),
    (
        "Summarize in one sentence: The patient, a 58-year-old man with type 2 diabetes, came in "
        "with two days of fever and a productive cough. An X-ray showed consolidation in the right "
        "lower lobe. He was given antibiotics and fluids, improved, and went home on day four.",
        "A diabetic man of 58 was treated for pneumonia in his right lung, and recovered enough to "
        "leave the hospital after four days.",
    ),
    (
        "Give me a quick vegetarian dinner for two, as JSON.",
        '{\n  "title": "Lemon and chickpea pasta",\n  "minutes": 20,\n  "vegan": false,\n'
        '  "ingredients": ["200 g spaghetti", "1 tin of chickpeas", "2 cloves of garlic", '
        '"1 lemon", "40 g hard cheese"],\n  "steps": [\n    "Boil the pasta in salted water.",\n'
        '    "Fry the garlic and chickpeas in olive oil until golden.",\n'
        '    "Toss everything with the zest, the juice and the cheese."\n  ]\n}',
    ),
    (
        "Write a short poem about the first cold morning of autumn.",
        "The grass has turned to silver overnight,\nand every breath goes up like chimney smoke.\n"
        "The swallows left before the early light;\nthe garden knew it long before we woke.\n\n"
        "I find my gloves, one missing, as before,\nand stand a while, unwilling, at the door.",
    ),
    (
        "Is it better to work from home or in an office? What do you think?",
        "It depends on the work and on the person. At home, most people save the commute and find "
        "it easier to concentrate, but they can feel isolated, and new colleagues learn more "
        "slowly when they can't overhear anyone. An office makes quick questions and friendships "
        "easier, at the price of noise and travel. Many teams therefore meet on two fixed days a "
        "week. If you tell me what you do, I can be more specific.",
    ),
)
