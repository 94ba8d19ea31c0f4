// @desc: Ask the user questions until the objective is clear enough to answer
CREATE
(start:Control {name:"Start"}),
(end:Control {name:"End"}),
(is_clear:Decision {
    name:"See whether anything is missing",
    question:"Is the objective clear enough to answer?"
}),
(ask:Action {
    name:"Ask for what is missing",
    tool:"AskUser",
    prompt:"Ask the user one short question."
}),
(restate:Action {
    name:"Restate the objective",
    tool:"UpdateObjective",
    prompt:"Write the objective again in one sentence, with what the user has added."
}),
(start)-[:NEXT]->(is_clear),
(is_clear)-[:YES]->(end),
(is_clear)-[:NO]->(ask),
(ask)-[:NEXT]->(restate),
(restate)-[:NEXT]->(is_clear)
