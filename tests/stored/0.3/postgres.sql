CREATE TABLE public.agency_conversations (
    key text NOT NULL,
    owner text NOT NULL,
    id text NOT NULL,
    branch text NOT NULL,
    holder text NOT NULL,
    expires double precision NOT NULL,
    revision bigint DEFAULT 0 NOT NULL,
    title text DEFAULT ''::text NOT NULL,
    updated double precision DEFAULT 0 NOT NULL,
    usd double precision DEFAULT 0,
    length integer DEFAULT 0 NOT NULL,
    tail integer DEFAULT 0 NOT NULL,
    is_running integer DEFAULT 0 NOT NULL,
    state text DEFAULT '{}'::text NOT NULL
);
CREATE TABLE public.agency_events (
    run text NOT NULL,
    number integer NOT NULL,
    events text NOT NULL,
    written double precision NOT NULL
);
CREATE TABLE public.agency_formats (
    name text NOT NULL,
    version integer NOT NULL
);
CREATE TABLE public.agency_ledger (
    key text NOT NULL,
    document text NOT NULL,
    revision bigint NOT NULL
);
CREATE TABLE public.agency_messages (
    conversation text NOT NULL,
    part text NOT NULL,
    "position" integer NOT NULL,
    id text,
    message text NOT NULL
);
CREATE TABLE public.agency_runs (
    holder text NOT NULL,
    conversation text NOT NULL,
    request text NOT NULL,
    started double precision NOT NULL,
    is_cancelled integer DEFAULT 0 NOT NULL,
    is_followed integer DEFAULT 0 NOT NULL
);
INSERT INTO public.agency_conversations VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', 'añn', 'c1', '9f49ffc62fc61e38f52fe2d7321626a8', '9680dae14590682892411f34e9b1c239', 0, 23, 'Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! ', 1798719353.319933, NULL, 10, 4, 0, '{"working":[1],"question":[1,true]}');
INSERT INTO public.agency_conversations VALUES ('f0abe64c9119714f8885839b802daf67', 'bob', 'c1', '947728e9a8e26da900ace1e244381987', '4acd67d232e340fbc311d8ab5ba3b9c0', 0, 3, 'Open?', 1798719353.363436, NULL, 2, 0, 0, '{"working":[],"question":[1,true]}');
INSERT INTO public.agency_formats VALUES ('conversations', 1);
INSERT INTO public.agency_formats VALUES ('ledger', 1);
INSERT INTO public.agency_ledger VALUES ('budget:monthly', '{"version":2,"state":{"period":"2026-12","id":"e374085aeafbd766","calls":1,"tokens":10,"usd":0,"in_flight":{}},"writes":2}', 2);
INSERT INTO public.agency_ledger VALUES ('quota:3600.0:default', '{"version":2,"state":{"slots":{"49964426":[1798719353.472673,1,0]},"line":[]},"writes":2}', 2);
INSERT INTO public.agency_ledger VALUES ('budget:all', '{"version":2,"state":{"id":"26ed0209ef31e9ee","calls":2,"tokens":65,"usd":0,"in_flight":{"7e4e7b898822e6e5":{"calls":1,"tokens":55,"usd":0.0,"until":1798719413.489709}}},"writes":3}', 3);
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 0, NULL, '{"role":"user","text":"Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! Hi! "}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 1, NULL, '{"role":"assistant","text":"Hello."}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 2, NULL, '{"role":"user","text":"Caf\u00e9 \u2615?","attachments":[{"data":"iVBORw==","media_type":"image/png"}]}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 3, NULL, '{"role":"assistant","text":"Welcome."}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 4, NULL, '{"role":"user","text":"Refund me."}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 5, NULL, '{"role":"assistant","text":"","tool_calls":[{"id":"c1","name":"billing","arguments":"{}"}]}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 6, NULL, '{"role":"tool","text":"Handed over. You are now billing: carry on with the user''s request.","tool_call_id":"c1","agent_data":{"active":"billing"}}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 7, NULL, '{"role":"assistant","text":"","tool_calls":[{"id":"c2","name":"terms","arguments":"{}"}]}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 8, NULL, '{"role":"tool","text":"Clause 0.\nClause 1.\nClause 2.\nClause 3.\nClause 4.\nClause 5.\nClause 6.\nClause 7.\nClause 8.\nClause 9.\nClause 10.\nClause 11.\nClause 12.\nClause 13.\nClause\n[... 890 characters cut (id=\"ba7c5d25\", offset=150) ...]\ne 95.\nClause 96.\nClause 97.\nClause 98.\nClause 99.\n","tool_call_id":"c2","agent_data":{"keep":true,"whole":"Clause 0.\nClause 1.\nClause 2.\nClause 3.\nClause 4.\nClause 5.\nClause 6.\nClause 7.\nClause 8.\nClause 9.\nClause 10.\nClause 11.\nClause 12.\nClause 13.\nClause 14.\nClause 15.\nClause 16.\nClause 17.\nClause 18.\nClause 19.\nClause 20.\nClause 21.\nClause 22.\nClause 23.\nClause 24.\nClause 25.\nClause 26.\nClause 27.\nClause 28.\nClause 29.\nClause 30.\nClause 31.\nClause 32.\nClause 33.\nClause 34.\nClause 35.\nClause 36.\nClause 37.\nClause 38.\nClause 39.\nClause 40.\nClause 41.\nClause 42.\nClause 43.\nClause 44.\nClause 45.\nClause 46.\nClause 47.\nClause 48.\nClause 49.\nClause 50.\nClause 51.\nClause 52.\nClause 53.\nClause 54.\nClause 55.\nClause 56.\nClause 57.\nClause 58.\nClause 59.\nClause 60.\nClause 61.\nClause 62.\nClause 63.\nClause 64.\nClause 65.\nClause 66.\nClause 67.\nClause 68.\nClause 69.\nClause 70.\nClause 71.\nClause 72.\nClause 73.\nClause 74.\nClause 75.\nClause 76.\nClause 77.\nClause 78.\nClause 79.\nClause 80.\nClause 81.\nClause 82.\nClause 83.\nClause 84.\nClause 85.\nClause 86.\nClause 87.\nClause 88.\nClause 89.\nClause 90.\nClause 91.\nClause 92.\nClause 93.\nClause 94.\nClause 95.\nClause 96.\nClause 97.\nClause 98.\nClause 99.\n"}}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', 'working', 1, NULL, '{"role":"system","text":"Earlier in this conversation:\nTwo greetings.","origin":"summary"}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '/9/7c1c97df17c06692', 1, NULL, '{"role":"assistant","text":"","tool_calls":[{"id":"c4","name":"refund","arguments":"{\"euros\": 5}"}],"agent_data":{"waited":["c4"]}}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '/9/7c1c97df17c06692', 0, NULL, '{"role":"user","text":"Refund 5 \u20ac and 7 \u20ac."}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '/9/7c1c97df17c06692', 2, NULL, '{"role":"tool","text":"Refunded 5 \u20ac.","tool_call_id":"c4"}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '', 9, NULL, '{"role":"assistant","text":"","tool_calls":[{"id":"c3","name":"clerk","arguments":"{\"message\": \"Refund 5 \\u20ac and 7 \\u20ac.\"}"}],"agent_data":{"holds":{"c3":{"approvers":0,"is_settled":true}},"helpers":{"c3":{"conversation":"3babb4486f59b56d6c6efde7cd765385","messages":4}},"waited":["c3"]}}');
INSERT INTO public.agency_messages VALUES ('13e2e4e28d30607e25dda4fb9bfb220f', '/9/7c1c97df17c06692', 3, NULL, '{"role":"assistant","text":"","tool_calls":[{"id":"c5","name":"refund","arguments":"{\"euros\": 7}"}],"agent_data":{"holds":{"c5":{"approvers":0,"needs_decision":true}},"waited":["c5"]}}');
INSERT INTO public.agency_messages VALUES ('f0abe64c9119714f8885839b802daf67', '', 0, NULL, '{"role":"user","text":"Open?"}');
INSERT INTO public.agency_messages VALUES ('f0abe64c9119714f8885839b802daf67', '', 1, NULL, '{"role":"assistant","text":"Yes."}');
ALTER TABLE ONLY public.agency_conversations
    ADD CONSTRAINT agency_conversations_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.agency_events
    ADD CONSTRAINT agency_events_pkey PRIMARY KEY (run, number);
ALTER TABLE ONLY public.agency_formats
    ADD CONSTRAINT agency_formats_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.agency_ledger
    ADD CONSTRAINT agency_ledger_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.agency_messages
    ADD CONSTRAINT agency_messages_pkey PRIMARY KEY (conversation, part, "position");
ALTER TABLE ONLY public.agency_runs
    ADD CONSTRAINT agency_runs_pkey PRIMARY KEY (holder);
CREATE INDEX agency_conversations_by_owner ON public.agency_conversations USING btree (owner, updated);
CREATE INDEX agency_runs_by_conversation ON public.agency_runs USING btree (conversation);
ALTER TABLE ONLY public.agency_events
    ADD CONSTRAINT agency_events_run_fkey FOREIGN KEY (run) REFERENCES public.agency_runs(holder) ON DELETE CASCADE;
ALTER TABLE ONLY public.agency_messages
    ADD CONSTRAINT agency_messages_conversation_fkey FOREIGN KEY (conversation) REFERENCES public.agency_conversations(key) ON DELETE CASCADE;
ALTER TABLE ONLY public.agency_runs
    ADD CONSTRAINT agency_runs_conversation_fkey FOREIGN KEY (conversation) REFERENCES public.agency_conversations(key) ON DELETE CASCADE;
