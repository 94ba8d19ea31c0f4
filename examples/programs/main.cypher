// @desc: Find out what the user wants, then answer
CREATE
(start:Control {name:"Start"}),
(end:Control {name:"End"}),
(clarify:Program {name:"Make the request clear", program:"clarify"}),
(answer:Action {
    name:"Answer the user",
    tool:"Speak",
    prompt:"Answer the objective in {language}, in two sentences."
}),
(start)-[:NEXT]->(clarify),
(clarify)-[:NEXT]->(answer),
(answer)-[:NEXT]->(end)
