# Everyday requests of eight kinds, written by a language model before the default policy was tuned.
# Within a kind, the 1st, 3rd, 5th... are for tuning, and the 2nd, 4th, 6th... for reporting.
# `needs` is what a usable reply must hold, beside being whole and doing what was asked.
chat:
  - {ask: "Hi there!", needs: a greeting}
  - {ask: "Good morning, how are you today?", needs: a greeting}
  - {ask: "thanks, that was really helpful", needs: a polite acknowledgement}
  - {ask: "What kinds of things can you help me with?", needs: some things that it can do}
  - {ask: "I had a rough day at work and I just want to vent for a second.", needs: sympathy}
  - {ask: "Tell me a joke about cats.", needs: a joke about cats}
  - history: ["I'm planning a trip to Lisbon in May.", "That sounds lovely! How can I help?"]
    ask: Remind me, where did I say I was going?
    needs: Lisbon
  - history: ["My dog is a beagle and she is three years old.", "Beagles are great company!"]
    ask: How old did I say she is?
    needs: three
  - system: You are a pirate. Always talk like one.
    ask: Hello, who are you?
    needs: a pirate's voice
  - system: Always reply in French.
    ask: Hello! Nice to meet you.
    needs: a greeting in French
fact:
  - {ask: "What is the capital of Australia?", needs: Canberra}
  - {ask: "Who wrote Pride and Prejudice?", needs: Jane Austen}
  - {ask: "what's the boiling point of water in fahrenheit", needs: "212"}
  - {ask: "how many bones are in the adult human body", needs: "206"}
  - {ask: "In which year did the Berlin Wall fall?", needs: "1989"}
  - {ask: "Which planet has the Great Red Spot?", needs: Jupiter}
  - {ask: "Tell me the chemical symbol for potassium.", needs: K}
  - {ask: "Can you tell me what currency they use in Switzerland?", needs: the Swiss franc}
  - history: ["Who painted the Mona Lisa?", "Leonardo da Vinci painted it."]
    ask: And which museum is it in?
    needs: the Louvre
  - history: ["What is the largest country in South America?", "Brazil is the largest."]
    ask: What language do they speak there?
    needs: Portuguese
explain:
  - {ask: "Explain how vaccines work in simple terms.", needs: training the immune system}
  - {ask: "Why is the sky blue?", needs: short wavelengths scatter more}
  - {ask: "What's the difference between a virus and a bacterium?", needs: a cell against something that needs a host}
  - {ask: "What is the difference between TCP and UDP?", needs: reliable and ordered against fast and unreliable}
  - {ask: "Explain compound interest like I'm ten.", needs: interest on interest}
  - {ask: "How does a refrigerator keep food cold?", needs: a refrigerant carries heat out}
  - {ask: "what is inflation and why does it happen", needs: rising prices and a cause}
  - {ask: "Can you explain what a database index is and when I should add one?", needs: faster reads at some cost}
  - {ask: "How do I get a red wine stain out of a cotton shirt?", needs: safe steps}
  - {ask: "Give me three tips for sleeping better.", needs: three sensible tips}
write:
  - {ask: "Write a haiku about autumn rain.", needs: three short lines on the subject}
  - {ask: "Write a four-line poem about the sea.", needs: four lines on the subject}
  - {ask: "Draft a short email to my landlord saying the kitchen tap is leaking.", needs: an email about the tap}
  - {ask: "Write a short email asking my manager for next Friday off.", needs: an email that asks for Friday}
  - {ask: "Give me five name ideas for a small bakery.", needs: five names}
  - {ask: "I need a birthday message for my grandmother, who is turning 90.", needs: a warm message with the age}
  - {ask: "Write a two-sentence product description for a steel water bottle.", needs: about two sentences}
  - {ask: "Write a very short bedtime story about a fox who is afraid of the dark.", needs: a story with an ending}
  - {ask: "Write an out-of-office reply. I'm away until 3 March.", needs: the date}
  - system: You write copy for a bicycle shop. Keep everything under 40 words.
    ask: Announce our spring sale, 20% off all helmets.
    needs: the offer in about 40 words or fewer
rewrite:
  - {ask: "Make this more polite: Send me the report now.", needs: a polite request for the report}
  - {ask: "Make this sound more professional: hey, cant make the meeting, something came up", needs: a formal apology}
  - {ask: "Fix the grammar: Me and him goes to the store yesterday and buyed apples.", needs: went and bought}
  - {ask: "Correct the mistakes: Their going to there house, and its to far to walk.", needs: "They're, their, it's, too"}
  - {ask: "Translate into Spanish: Where is the nearest train station?", needs: a right translation}
  - {ask: "Translate to German: I would like a coffee with milk, please.", needs: a right translation}
  - ask: 'Shorten this: "Due to the fact that it was raining very heavily, we made the decision to postpone the event until a later date."'
    needs: a shorter sentence that means the same
  - ask: 'Rewrite in plain English: "The lessee shall remit payment no later than the fifth day of each calendar month."'
    needs: pay by the fifth of each month
  - history: ["Write one sentence inviting the team to lunch.", "You are cordially invited to join us for lunch on Thursday at noon."]
    ask: Make it more casual.
    needs: a casual invitation for Thursday
  - {ask: "Turn this into a bulleted list: we need eggs, two litres of milk, flour, and a bag of sugar.", needs: four bullets}
summarise:
  - ask: >-
      Summarise in one sentence: The city council voted 7 to 2 on Tuesday to close Market Street to cars from June.
      Shop owners had feared losing customers, but a trial last summer raised foot traffic by 18%. Buses and delivery
      vans will still be allowed before 10 am.
    needs: the street closes to cars
  - ask: >-
      Summarize this: Our quarterly revenue rose 12% to $4.1 million, driven by the new subscription plan. Costs also
      rose, mainly from hiring six engineers. Churn fell from 5% to 3%. We expect slower growth next quarter because
      two large contracts end.
    needs: revenue up and slower growth ahead, with no invented figure
  - ask: >-
      TL;DR please. I ordered the blender on the 2nd and it arrived on the 15th, a week late. The jug was cracked. I
      called support twice and waited 40 minutes each time. They finally sent a new jug, and now it works fine, but I
      would not order from them again.
    needs: late, damaged, poor support
  - ask: >-
      What are the action items in these notes? Design will send new mockups by Wednesday. The launch stays on 14 May.
      Finance must approve the ad budget this week. We talked about the office party. Support needs to update the FAQ
      before launch.
    needs: mockups, budget, FAQ
  - ask: >-
      Our policy: Items can be returned within 30 days with a receipt. Sale items can only be exchanged. Opened
      software cannot be returned. Question: can I get a refund on a sale item?
    needs: no, only an exchange
  - ask: >-
      The museum is open from 9 to 5 on weekdays and from 10 to 4 on Saturdays. It is closed on Sundays and public
      holidays. Entry is free for children under 12. What time does it close on Saturday?
    needs: "4"
  - ask: >-
      Give this a title: Honeybees tell each other where food is by dancing. The angle of the dance shows the direction
      relative to the sun, and its length shows the distance. Other bees follow the dancer and then fly to the spot.
    needs: a title about the bees' dance
  - ask: >-
      Give me the key points as bullets. Remote work saves commuting time and lets firms hire from anywhere. However,
      new staff learn more slowly without colleagues nearby, and some people feel isolated. Most of the firms surveyed
      have settled on two or three office days a week.
    needs: benefits, drawbacks and the hybrid outcome
  - ask: 'Is this review positive or negative? "The room was tiny, the wifi never worked and nobody at the desk cared."'
    needs: negative
  - ask: >-
      Pull out the date, place and price: Join us for the harvest fair on 21 September at Mill Green. Tickets are
      8 euros at the gate.
    needs: 21 September, Mill Green, 8 euros
code:
  - {ask: "Write a Python function that checks whether a string is a palindrome.", needs: working code}
  - {ask: "Write a Python function that returns the nth Fibonacci number.", needs: working code}
  - {ask: "How do I list all files bigger than 100 MB on Linux?", needs: find with -size}
  - {ask: "How do I undo my last git commit but keep the changes?", needs: git reset to HEAD~1 without --hard}
  - {ask: "SQL query to count orders per customer, table orders(id, customer_id, total)", needs: GROUP BY customer_id}
  - {ask: "Write a SQL query for the five highest paid people in employees(name, salary).", needs: ORDER BY and a limit}
  - ask: "Why does this fail?\n\nnums = [1, 2, 3]\nprint(nums[3])"
    needs: the index is out of range
  - ask: "Find the bug:\n\ndef mean(xs):\n    total = 0\n    for x in xs:\n        total = x\n    return total / len(xs)"
    needs: total += x
  - {ask: "JavaScript one-liner to remove duplicates from an array?", needs: a Set or a filter}
  - {ask: "How do I center a div with CSS?", needs: flex or grid that works}
reason:
  - {ask: "What is 15% of 80?", needs: "12"}
  - {ask: "What's 17 times 23?", needs: "391"}
  - {ask: "A bill of $84 is split between 4 people, plus a 10% tip. How much does each pay?", needs: "23.10"}
  - {ask: "A jacket costs $120 and is 25% off. What do I pay?", needs: "90"}
  - {ask: "My train leaves at 9:40 and takes 2 hours 35 minutes. When do I arrive?", needs: "12:15"}
  - {ask: "A recipe for 4 needs 300 g of rice. How much do I need for 6?", needs: 450 g}
  - {ask: "Should I learn Python or JavaScript first? I want to build websites.", needs: a recommendation with a reason}
  - {ask: "I have eggs, spinach and feta. What can I cook in 15 minutes?", needs: a dish from those}
  - {ask: "Sort these from smallest to largest: 0.5, 1/3, 0.45, 2/5", needs: "1/3, 2/5, 0.45, 0.5"}
  - {ask: "Plan a simple 3-day workout week for a beginner with no equipment.", needs: three days without equipment}
